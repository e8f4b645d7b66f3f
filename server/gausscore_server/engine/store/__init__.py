"""The models being served, their folder and their memory, and every change to them."""
