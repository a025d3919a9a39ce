from setuptools import find_namespace_packages, setup

EXTRAS = {
    "atari": ["ale-py>=0.12.1", "opencv-python-headless>=4.11"],
    "gymnax": ["gymnax>=1.1.0"],
    "mujoco": ["mujoco>=4.2", "imageio>=2.37"],
    # Box2D has no wheel for Python 3.14, or for Linux on ARM.
    "box2d": [
        "box2d==2.3.10; python_version < '3.14' and platform_machine != 'aarch64'",
        "pygame-ce>=2.5.8",
    ],
    "pettingzoo": ["pettingzoo>=1.28", "mpe2>=1.2", "pygame-ce>=2.5.8"],
    "imitation": ["minari[hdf5]>=0.5.4", "pillow>=11", "protobuf>=6"],
    "report": ["plotly>=7", "matplotlib>=3.10"],
    "wandb": ["wandb>=0.32"],
    # MLflow's default store is SQLite, which needs the other two.
    "mlflow": ["mlflow-skinny>=3.19", "alembic>=1.20", "sqlalchemy>=2.1"],
    # The exporter needs flax.nnx, which does not import on jax 0.12.
    "onnx": ["jax<0.12", "jax2onnx>=0.17.1", "onnxruntime>=1.30"],
    "ray": ["ray>=2.61"],
    "search": ["optuna>=5.1"],
    "video": ["av>=18", "pillow>=11", "pygame-ce>=2.5.8"],
    "brax": ["brax>=0.14.2"],
    "pgx": ["pgx>=2.6"],
    "jaxmarl": ["jaxmarl>=0.2"],
    # Jumanji imports dm-tree, but does not require it.
    "jumanji": ["jumanji>=1.1.2", "dm-tree>=0.1.10"],
    "xminigrid": ["xminigrid>=0.9.3"],
}
EXTRAS["all"] = sorted({requirement for extra in EXTRAS.values() for requirement in extra})
# These take hundreds of megabytes each, and Craftax's pygame overwrites the files of pygame-ce.
EXTRAS["playground"] = ["playground>=0.2"]
EXTRAS["envpool"] = ["envpool>=1.2.5"]
EXTRAS["craftax"] = ["craftax>=1.6.1"]
# Installed together with the others, the plugin gets the version that they allow of JAX.
EXTRAS["cuda"], EXTRAS["cuda12"] = ["jax[cuda13]"], ["jax[cuda12]"]
EXTRAS["test"] = ["hypothesis", "mypy", "pytest", "pytest-xdist", "rlax", "ruff"]

setup(
    name="levodopa",
    version="0.1.0",
    description="Deep reinforcement learning in JAX, configured by gin, with exact resume",
    python_requires=">=3.11",
    packages=find_namespace_packages(
        include=["agents*", "configs*", "replay_memory*", "runners*"], exclude=["*.__pycache__"]
    ),
    package_data={"": ["*.css", "*.csv", "*.gin", "*.html", "*.js", "py.typed"]},
    install_requires=[
        "absl-py>=2.3",
        "cloudpickle>=3.0",
        "filelock>=3.16",
        "flax>=0.12.8",
        # The runner relies on some of gin's private names.
        "gin-config==0.5.0",
        "gymnasium>=1.3.0",
        "jax>=0.10.2",
        # With the NumPy that Python 3.11 gets, importing 0.7.0 takes seconds.
        "ml_dtypes!=0.7.0; python_version < '3.12'",
        "mctx>=0.0.71",
        "numpy>=2.0",
        "optax>=0.2.9",
        "rich>=13.9",
        "safetensors>=0.8.0",
        "scipy>=1.15",
        "tensorboardX>=2.6.5",
    ],
    extras_require=EXTRAS,
)
