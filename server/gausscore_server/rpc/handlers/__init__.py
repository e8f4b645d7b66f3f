"""One function for each RPC, which decodes its request, calls the engine and encodes the response."""
