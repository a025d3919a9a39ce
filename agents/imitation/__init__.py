"""Learning from demonstrations and from learnt rewards, around any suitable agent."""
