"""What runs the calls: admission, the queue and its batches, the models being served. It knows no protobuf."""
