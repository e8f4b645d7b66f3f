"""The HTTP front: the methods that only read, as JSON, through the same handlers as gRPC."""
