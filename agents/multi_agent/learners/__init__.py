"""Learning rules that see or model the other players' actions."""
