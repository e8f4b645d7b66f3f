"""The parts of `gausscore predict --queries`: the queries as they wait on disk, and the file of answers."""
