"""Files in Dopamine's vocabulary, written here from the values of its published settings."""

import operator
import re
import sys
from math import pi

import gin
import pytest

from agents import InputError
from runners import run_experiment
from tests import support
from tests.runners.gin_config.commands import agent_of, run_train, screens, vectors, write

COMMON = [f"discrete_domains.{name}" for name in ("atari_lib", "gym_lib", "run_experiment")]
TF = [
    *COMMON,
    "discrete_domains.legacy_networks",
    *(f"tf.agents.{name}.{name}_agent" for name in ("dqn", "rainbow", "implicit_quantile")),
    *(f"tf.replay_memory.{name}_replay_buffer" for name in ("circular", "prioritized")),
]
JAX_AGENTS = ("dqn", "rainbow", "full_rainbow", "quantile", "implicit_quantile")
JAX = [
    *COMMON,
    *(f"jax.agents.{name}.{name}_agent" for name in JAX_AGENTS),
    *("jax.networks", "jax.replay_memory.replay_buffer", "jax.replay_memory.samplers"),
]
LAB = [*JAX, TF[-1], "discrete_domains.checkpointer", "labs.atari_100k.atari_100k_rainbow_agent"]
CLASSES = {
    "dqn": ("DQNAgent", "DQNAgent"),
    "rainbow": ("RainbowAgent", "RainbowAgent"),
    "implicit_quantile": ("RainbowAgent", "ImplicitQuantileAgent"),
    "jax_dqn": ("JaxDQNAgent", "DQNAgent"),
    "jax_rainbow": ("JaxRainbowAgent", "RainbowAgent"),
    "jax_quantile": ("JaxQuantileAgent", "QuantileAgent"),
    "jax_implicit_quantile": ("JaxImplicitQuantileAgent", "ImplicitQuantileAgent"),
    "full_rainbow": ("JaxDQNAgent", "RainbowAgent"),
}
BOUNDS = {
    "CARTPOLE": ((-2.4, -5, -pi / 12, -2 * pi), (2.4, 5, pi / 12, 2 * pi)),
    "ACROBOT": ((-1, -1, -1, -1, -5, -5), (1, 1, 1, 1, 5, 5)),
    "MOUNTAINCAR": ((-1.2, -0.07), (0.6, 0.07)),
    "LUNAR": ((), ()),
}


def bind(owner, **values):
    """Text that starts with @ or % is written as it is."""
    return [
        f"{owner}.{name} = {value if str(value)[0] in '@%' else repr(value)}"
        for name, value in values.items()
    ]


@pytest.fixture
def old_file(tmp_path):
    def make(agent_name, *lines):
        is_tensorflow = agent_name in ("dqn", "rainbow", "implicit_quantile")
        modules = TF if is_tensorflow else JAX if agent_name else LAB
        imports = [f"import dopamine.{module}" for module in modules]
        imports.append("import gin.tf.external_configurables" if is_tensorflow else "import flax")
        chosen = bind("create_agent", agent_name=agent_name) if agent_name else []
        return write(tmp_path / "old.gin", *imports, *lines, *chosen)

    return make


def check(agent, **expected):
    """`a__b` stands for agent.a.b, and `kind` for the name of a class."""
    paths = {name: name.replace("kind", "@").replace("__", ".") for name in expected}
    found = {
        name: operator.attrgetter(path.replace("@", "__class__.__name__"))(agent)
        for name, path in paths.items()
    }
    assert found == expected


def adam(rate, epsilon):
    return {
        "optimizer__kind": "Adam",
        "optimizer__learning_rate": rate,
        "optimizer__epsilon": epsilon,
    }


def rmsprop(rate, decay, epsilon, centered, initial_scale):
    fields = {"learning_rate": rate, "decay": decay, "epsilon": epsilon, "centered": centered}
    fields.update(kind="RMSProp", initial_scale=initial_scale)
    return {f"optimizer__{name}": value for name, value in fields.items()}


SILENT = {
    **{"gamma": 0.99, "update_horizon": 1, "min_replay_history": 20_000, "update_period": 4},
    **{"target_update_period": 8_000, "epsilon_train": 0.01, "epsilon_eval": 0.001},
    **{"epsilon_fn": "linear", "epsilon_decay_period": 250_000, "stack_size": 4},
    **{"replay_scheme": "uniform", "noisy": False, "dueling": False, "double_dqn": False},
    **{"replay__replay_capacity": 1_000_000, "replay__batch_size": 32},
    **{"network__padding": "SAME", "network__initializer": "fan_in_uniform"},
}
XAVIER = {"network__initializer": "xavier_uniform"}
JAX_ADAM, TF_ADAM = adam(6.25e-5, 1.5e-4), adam(2.5e-4, 3.125e-4)
C51 = {"num_atoms": 51, "vmin": -10, "vmax": 10, "replay_scheme": "prioritized"}
IQN = {"num_tau_samples": 32, "num_tau_prime_samples": 32, "num_quantile_samples": 32}
IQN.update(kappa=1, quantile_embedding_dim=64)
DEFAULTS = {
    "dqn": {**XAVIER, **rmsprop(2.5e-4, 0.95, 1e-5, True, 1), "loss_type": "huber"},
    "rainbow": {**TF_ADAM, **C51},
    "implicit_quantile": {**TF_ADAM, **IQN},
    "jax_dqn": {**XAVIER, **JAX_ADAM, "loss_type": "mse"},
    "jax_rainbow": {**JAX_ADAM, **C51},
    "jax_implicit_quantile": {**JAX_ADAM, **IQN},
    "jax_quantile": {
        **{**JAX_ADAM, "num_atoms": 200, "kappa": 1, "replay_scheme": "prioritized"},
        **{"min_replay_history": 50_000, "target_update_period": 10_000},
        **{"epsilon_train": 0.1, "epsilon_eval": 0.05, "epsilon_decay_period": 1_000_000},
    },
    "full_rainbow": {
        **{**XAVIER, **JAX_ADAM, **C51, "noisy": True, "dueling": True, "double_dqn": True},
        **{"noise_scale": 0.1, "epsilon_fn": "constant", "epsilon_train": 0},
    },
}


@pytest.mark.parametrize("name", CLASSES)
def test_silent_defaults(name, old_file, capsys):
    agent = agent_of(files=[old_file(name)], env=screens())
    check(agent, kind=CLASSES[name][1], **{**SILENT, **DEFAULTS[name]})
    runner = {"clip_rewards": True, "max_steps_per_episode": 27_000, "allow_clipped_returns": True}
    assert gin.get_bindings(run_experiment.TrainRunner) == runner
    assert capsys.readouterr().err == ""
    assert not {"dopamine", "tensorflow", "gin.tf"} & set(sys.modules)


SHARED = {"gamma": 0.9, "update_horizon": 2, "min_replay_history": 11, "update_period": 3}
SHARED.update(target_update_period=12, epsilon_train=0.2, epsilon_eval=0.3, epsilon_decay_period=13)
ATOMS = {"num_atoms": 7, "vmax": 5.0, "replay_scheme": "uniform"}
TAUS = {"kappa": 2.0, "num_tau_samples": 4, "num_tau_prime_samples": 5, "num_quantile_samples": 6}
OWN = {
    "rainbow": ("RainbowAgent", ATOMS),
    "implicit_quantile": ("ImplicitQuantileAgent", TAUS),
    "jax_rainbow": ("JaxRainbowAgent", ATOMS),
    "jax_quantile": ("JaxQuantileAgent", {"kappa": 2, "num_atoms": 7, "replay_scheme": "uniform"}),
    "jax_implicit_quantile": ("JaxImplicitQuantileAgent", TAUS),
    "full_rainbow": (
        "JaxFullRainbowAgent",
        {**ATOMS, "noisy": False, "dueling": False, "double_dqn": False},
    ),
}


@pytest.mark.parametrize("name", CLASSES)
def test_every_parameter_of_an_agent_arrives(name, old_file):
    shared_class, (own_class, own) = CLASSES[name][0], OWN.get(name, ("", {}))
    lines = [*bind(shared_class, **SHARED), *bind(own_class, **own)]
    explorer = own_class if name == "full_rainbow" else shared_class
    lines += bind(explorer, epsilon_fn="@dqn_agent.identity_epsilon")
    if shared_class.startswith("Jax"):
        lines += bind(shared_class, optimizer="adam")
        lines += bind("create_optimizer", learning_rate=0.5, eps=0.25)
        lines += bind("ReplayBuffer", max_capacity=500, batch_size=9)
    else:
        lines += bind(shared_class, optimizer="@tf.train.AdamOptimizer()", tf_device="/gpu:0")
        lines += bind("tf.train.AdamOptimizer", learning_rate=0.5, epsilon=0.25)
        replay = "WrappedReplayBuffer" if name == "dqn" else "WrappedPrioritizedReplayBuffer"
        lines += bind(replay, replay_capacity=500, batch_size=9)
    agent = agent_of(files=[old_file(name, *lines)], env=screens())
    check(agent, **SHARED, **own, **adam(0.5, 0.25), epsilon_fn="constant")
    check(agent, replay__replay_capacity=500, replay__batch_size=9)


@pytest.mark.parametrize(
    ("name", "lines", "expected"),
    [
        ("dqn", ["DQNAgent.optimizer = @tf.train.AdamOptimizer()"], adam(1e-3, 1e-8)),
        (
            "dqn",
            ["DQNAgent.optimizer = @tf.train.RMSPropOptimizer()"],
            rmsprop(2.5e-4, 0.9, 1e-10, False, 1),
        ),
        (
            "dqn",
            [
                "DQNAgent.optimizer = @tf.train.RMSPropOptimizer()",
                *bind("tf.train.RMSPropOptimizer", learning_rate=0.5, decay=0.25, epsilon=0.125),
                *bind("tf.train.RMSPropOptimizer", momentum=0.75, centered=True),
            ],
            {**rmsprop(0.5, 0.25, 0.125, True, 1), "optimizer__momentum": 0.75},
        ),
        (
            "jax_dqn",
            ["JaxDQNAgent.optimizer = 'rmsprop'"],
            rmsprop(6.25e-5, 0.999, 1.5e-4, False, 0),
        ),
        (
            "jax_dqn",
            [
                *bind("create_optimizer", learning_rate=0.5, beta2=0.25, eps=0.125, centered=True),
                *("NAME = 'rmsprop'", "JaxDQNAgent.optimizer = %NAME"),
            ],
            rmsprop(0.5, 0.25, 0.125, True, 0),
        ),
    ],
)
def test_optimizers(name, lines, expected, old_file):
    check(agent_of(files=[old_file(name, *lines)]), **expected)


def task_lines(owner, task, dtype_module):
    return bind(
        owner,
        observation_shape=f"%gym_lib.{task}_OBSERVATION_SHAPE",
        observation_dtype=f"%{dtype_module}.{task}_OBSERVATION_DTYPE",
        stack_size=f"%gym_lib.{task}_STACK_SIZE",
    )


def check_inputs(agent, task):
    low, high = BOUNDS[task]
    check(agent, stack_size=1, network__input_low=low, network__input_high=high, **XAVIER)


@pytest.mark.parametrize(
    ("network", "task"),
    [
        *(("CartpoleDQN", "CARTPOLE"), ("CartpoleRainbow", "CARTPOLE")),
        *(("AcrobotDQN", "ACROBOT"), ("AcrobotRainbow", "ACROBOT")),
        *(("LunarLanderDQN", "LUNAR"), ("MountainCarDQN", "MOUNTAINCAR")),
    ],
)
def test_tensorflows_classic_networks(network, task, old_file):
    name = "dqn" if network.endswith("DQN") else "rainbow"
    owner = CLASSES[name][0]
    lines = bind(owner, network=f"@legacy_networks.{network}Network")
    agent = agent_of(files=[old_file(name, *lines, *task_lines(owner, task, "gym_lib"))])
    check(agent, network__kind="MLP", network__hidden_sizes=(512, 512), network__activation="relu")
    check_inputs(agent, task)


@pytest.mark.parametrize("task", BOUNDS)
@pytest.mark.parametrize("network", ["ClassicControlDQN", "ClassicControlRainbow", "JaxFourierDQN"])
def test_jaxs_classic_networks(network, task, old_file):
    name = "jax_dqn" if network.endswith("DQN") else "jax_rainbow"
    owner, prefix = CLASSES[name][0], f"%jax_networks.{task}"
    lines = bind(owner, network=f"@networks.{network}Network")
    if task != "LUNAR":
        bounds = {"min_vals": f"{prefix}_MIN_VALS", "max_vals": f"{prefix}_MAX_VALS"}
        lines += bind(f"{network}Network", **bounds)
    agent = agent_of(files=[old_file(name, *lines, *task_lines(owner, task, "jax_networks"))])
    if "Fourier" in network:
        check(agent, network__kind="FourierBasis", network__order=3)
    else:
        check(agent, network__kind="MLP", network__hidden_sizes=(512, 512))
    check_inputs(agent, task)


def test_parameters_that_take_another_form_here(old_file):
    lines = bind("ClassicControlDQNNetwork", hidden_units=16, num_layers=3, min_vals=None)
    lines += bind("JaxDQNAgent", network="@networks.ClassicControlDQNNetwork", seed=5)
    lines += bind("JaxFullRainbowAgent", distributional=False, mse_loss=True)
    lines += bind("MaxEpisodeEvalRunner", max_noops=2)
    check(agent_of(files=[old_file("jax_dqn", *lines)]), network__hidden_sizes=(16, 16, 16))
    assert gin.query_parameter("Runner.seed") == 5
    assert gin.query_parameter("create_atari_environment.max_noops") == 8
    check(agent_of(files=[old_file("full_rainbow", *lines)]), kind="DQNAgent", loss_type="mse")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("rainbow", "DQNAgent.gamma = 0.5"),
        ("rainbow", "WrappedReplayBuffer.replay_capacity = 100"),
        ("dqn", "WrappedPrioritizedReplayBuffer.batch_size = 3"),
        ("jax_rainbow", "JaxDQNAgent.gamma = 0.5"),
        ("jax_rainbow", "JaxRainbowAgent.use_new_replay_buffer = True"),
        ("jax_rainbow", "JaxFullRainbowAgent.distributional = False"),
        ("jax_quantile", "JaxRainbowAgent.update_horizon = 9"),
        ("jax_dqn", "OutOfGraphReplayBuffer.replay_capacity = 100"),
        ("jax_rainbow", "OutOfGraphPrioritizedReplayBuffer.batch_size = 3"),
        ("jax_rainbow", "PrioritizedSamplingDistribution.max_capacity = 100"),
        ("full_rainbow", "JaxDQNAgent.epsilon_train = 0.5"),
        ("dqn", "DQNAgent.tf_device = '/gpu:0'"),
        ("jax_dqn", "create_agent.debug_mode = True"),
    ],
)
def test_a_binding_without_effect_changes_nothing_and_gets_a_notice(name, line, old_file, capsys):
    replay = "ReplayBuffer.max_capacity = 500"
    agent = agent_of(files=[old_file(name, replay, line)])
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.endswith(f"have no effect: {line.split()[0]}.")
    assert agent == agent_of(files=[old_file(name, replay)])


def test_a_jax_file_from_before_the_present_replay_sets_its_capacity(old_file):
    lines = bind("OutOfGraphReplayBuffer", replay_capacity=100, batch_size=3)
    agent = agent_of(files=[old_file("jax_dqn", *lines)])
    check(agent, replay__replay_capacity=100, replay__batch_size=3)


ATARI_100K = {  # Horizon, warm-up, target period, epsilons, decay period, rate, updates.
    "der": (10, 1600, 2000, 0.01, 0.001, 2000, 1e-4, 1),
    "otrainbow": (3, 20_000, 500, 0.01, 0.001, 50_000, 6.25e-5, 8),
    "drq": (10, 1600, 1, 0.1, 0.05, 5000, 1e-4, 1),
    "drq_eps": (10, 1600, 1, 0.01, 0.001, 5000, 1e-4, 1),
}


def atari_100k_lines(preset):
    *values, rate, updates = ATARI_100K[preset]
    names = ["update_horizon", "min_replay_history", "target_update_period", "epsilon_train"]
    fields = dict(zip([*names, "epsilon_eval", "epsilon_decay_period"], values, strict=True))
    is_drq, is_dueling = preset.startswith("drq"), preset != "otrainbow"
    head = {"num_atoms": 1, "distributional": False} if is_drq else {"num_atoms": 51, "vmax": 10.0}
    return [
        *bind("JaxDQNAgent", gamma=0.99, update_period=1, optimizer="adam", **fields),
        *bind(
            "JaxFullRainbowAgent",
            noisy=preset == "der",
            dueling=is_dueling,
            double_dqn=is_dueling,
            replay_scheme="uniform" if is_drq else "prioritized",
            num_updates_per_train_step=updates,
            epsilon_fn="@jax.agents.dqn.dqn_agent.linearly_decaying_epsilon",
            **head,
        ),
        *bind("Atari100kRainbowAgent", data_augmentation=is_drq),
        *bind("create_optimizer", learning_rate=rate, eps=1.5e-4),
        *bind("atari_lib.create_atari_environment", game_name="Pong", sticky_actions=False),
        *bind("AtariPreprocessing", terminal_on_life_loss=True),
        *bind("Runner", num_iterations=10, training_steps=10_000, max_steps_per_episode=27_000),
        *bind("MaxEpisodeEvalRunner", num_eval_episodes=100),
        *bind("OutOfGraphPrioritizedReplayBuffer", replay_capacity=1_000_000, batch_size=32),
        *bind("ReplayBuffer", max_capacity=1_000_000, batch_size=32),
        *bind("PrioritizedSamplingDistribution", max_capacity=1_000_000),
    ]


@pytest.mark.parametrize("preset", ATARI_100K)
def test_an_atari_100k_preset_equals_the_old_spelling(preset, old_file):
    def resolve(file):
        agent = agent_of(files=[file], env=screens())
        runner = {"evaluation_steps": 125_000, "allow_clipped_returns": True}
        runner |= gin.get_bindings(run_experiment.Runner)
        return agent, runner, gin.get_bindings(run_experiment.create_atari_environment)

    agent, runner, game = ours = resolve(f"configs/atari_100k/{preset}.gin")
    assert resolve(old_file(None, *atari_100k_lines(preset))) == ours
    is_drq = preset.startswith("drq")
    check(agent, kind="DQNAgent" if is_drq else "RainbowAgent", data_augmentation=is_drq)
    check(agent, updates_per_period=ATARI_100K[preset][-1], loss_type="huber")
    assert (runner["evaluation_episodes"], game["terminal_on_life_loss"]) == (100, True)


@pytest.mark.parametrize(
    ("preset", "line", "expected"),
    [
        (
            "dqn",
            "DQNAgent.optimizer = @tf.train.AdamOptimizer()\n"
            "tf.train.AdamOptimizer.learning_rate = 100",
            adam(100, 1e-8),
        ),
        (
            "rainbow",
            "RainbowAgent.optimizer = @tf.train.RMSPropOptimizer()\n"
            "tf.train.RMSPropOptimizer.learning_rate = 100",
            rmsprop(100, 0.9, 1e-10, False, 1),
        ),
        ("dqn", "WrappedReplayBuffer.replay_capacity = 100", {"replay__replay_capacity": 100}),
        (
            "rainbow",
            "WrappedPrioritizedReplayBuffer.replay_capacity = 1000",
            {"replay__replay_capacity": 1000},
        ),
        ("implicit_quantile", "RainbowAgent.update_horizon = 7", {"update_horizon": 7}),
        ("rainbow", "create_optimizer.eps = 0.5", adam(6.25e-5, 0.5)),
        ("dqn", "create_optimizer.eps = 0.5", rmsprop(2.5e-4, 0.95, 0.5, True, 1)),
        ("full_rainbow", "JaxFullRainbowAgent.distributional = False", {"kind": "DQNAgent"}),
        (
            "rainbow",
            "create_agent.agent_name = 'full_rainbow'",
            {"noisy": True, "epsilon_train": 0},
        ),
    ],
)
def test_old_spellings_on_the_command_line_override_a_preset(preset, line, expected):
    check(agent_of(line, files=[f"configs/atari/{preset}.gin"], env=screens()), **expected)


@pytest.mark.parametrize(
    ("keys", "field"),
    [
        (("JaxDQNAgent.gamma", "DQNAgent.gamma"), "gamma"),
        (("JaxRainbowAgent.gamma", "RainbowAgent.gamma"), "gamma"),
        (("JaxFullRainbowAgent.vmax", "RainbowAgent.vmax"), "vmax"),
        (("create_optimizer.eps", "Adam.epsilon"), "optimizer__epsilon"),
        (("tf.train.AdamOptimizer.epsilon", "Adam.epsilon"), "optimizer__epsilon"),
    ],
)
def test_later_wins_across_spellings(keys, field):
    for first, second in (keys, keys[::-1]):
        agent = agent_of(f"{first} = 0.25", f"{second} = 0.5", files=["configs/atari/rainbow.gin"])
        check(agent, **{field: 0.5})


def test_our_names_override_an_old_file(old_file, tmp_path):
    old = old_file(
        "jax_rainbow", "JaxRainbowAgent.gamma = 0.5", "JaxRainbowAgent.update_period = 9"
    )
    later = write(tmp_path / "later.gin", "DQNAgent.gamma = 0.25")
    agent = agent_of("DQNAgent.update_horizon = 5", files=[old, later])
    check(agent, gamma=0.25, update_horizon=5, update_period=9)
    agent = agent_of("create_agent.agent_name = 'munchausen'", files=[old])
    check(agent, kind="MunchausenAgent", gamma=0.5, **JAX_ADAM)
    noisy = old_file(None, *atari_100k_lines("der"))
    check(agent_of("DQNAgent.epsilon_train = 0.5", files=[noisy]), epsilon_train=0.5)
    check(
        agent_of("DQNAgent.noisy = False", files=[noisy]), epsilon_train=0.01, epsilon_fn="linear"
    )


@pytest.mark.parametrize("name", ["'LunarLander'", "'LunarLander-v2'"])
def test_a_retired_environment_gives_way_to_its_successor(name, old_file, capsys):
    pytest.importorskip("Box2D")
    lines = [f"create_gym_environment.environment_name = {name}"]
    run_experiment.load_gin_configs(
        [old_file("dqn", *lines, "create_gym_environment.version='v2'")]
    )
    assert run_experiment.create_gym_environment().spec.id == "LunarLander-v3"
    assert "retired LunarLander-v2, so this run uses LunarLander-v3" in capsys.readouterr().err


def test_the_other_labs_are_out_of_scope(old_file):
    path = old_file(None, "import dopamine.labs.redo.networks")
    status, _, message = run_train(f"--gin_files={path}")
    assert status == 2 and "labs other than Atari 100k are out of scope" in message


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("JaxDQNAgent.gama = 0.5", "Did you mean JaxDQNAgent.gamma = 0.5?"),
        ("JaxDQNAgent.optimizer = 'sgd'", "adam, rmsprop"),
        ("create_optimizer.anneal_learning_rate = True", "@LinearSchedule()"),
        ("create_atari_environment.use_ppo_preprocessing = True", "Only PPO takes"),
        ("SACAgent.target_update_type = 'hard'", "Bind this to 'soft'"),
        ("ClassicControlDQNNetwork.num_layers = 0.5", "num_layers must be a whole number"),
        ("mine.JaxDQNAgent.gamma = 0.5", "Nothing configurable is called 'mine.JaxDQNAgent'"),
    ],
)
def test_mistakes_in_an_old_file(line, cure, old_file):
    with pytest.raises(InputError, match=re.escape(cure)):
        agent_of(files=[old_file("jax_dqn", line)], env=vectors())


@pytest.mark.filterwarnings("ignore:.*CartPole-v0 is out of date")
@pytest.mark.parametrize("flavour", ["jax", "tensorflow"])
def test_one_run_of_an_old_file_migrates_it(flavour, tmp_path):
    old = support.ROOT / f"benchmarks/dopamine/{flavour}_cartpole.gin"
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 32"]
    short += ["Runner.evaluation_steps = 1", "Runner.max_steps_per_episode = 300"]
    short += ["DQNAgent.min_replay_history = 16", "MLP.hidden_sizes = (8,)"]
    status, _, notices = run_train(f"--gin_files={old}", f"--base_dir={tmp_path}", *short)
    assert (status, notices.count("Notice")) == (0, 1)
    (line,) = support.read_log(tmp_path)
    assert line["updates"] == 4 and bool(line["eval_episodes"]) == (flavour == "tensorflow")

    saved = tmp_path / "config.gin"
    assert not re.search(r"dopamine|Jax|tf[._]|Wrapped|_lib|Network|%|import ", saved.read_text())
    agent = agent_of(*short, files=[old], env=(env := vectors()))
    assert agent_of(files=[saved], env=env) == agent
    # The file's own limit holds in place of Gymnasium's 200 steps.
    assert run_experiment.create_gym_environment().spec.max_episode_steps is None
    assert run_train(f"--gin_files={saved}", f"--base_dir={tmp_path}").err == ""
