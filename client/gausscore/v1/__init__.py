"""The wire: stubs generated from proto/ by `make proto`, and the codecs that client and server share."""
