"""The screen: a compact copy of a table that rules most rows out before they are scored exactly."""
