"""The one agent that plays a whole game, by holding an agent for each player."""
