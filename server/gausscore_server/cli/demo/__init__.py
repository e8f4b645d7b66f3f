"""The small graph that `gausscore demo` trains on."""
