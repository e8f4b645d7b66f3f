"""The parts of `gausscore train`: its splits, its loop, where its model goes, and its summary."""
