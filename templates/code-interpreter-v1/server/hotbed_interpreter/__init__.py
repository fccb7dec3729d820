"""The server that E2B's code interpreter SDKs speak to."""
