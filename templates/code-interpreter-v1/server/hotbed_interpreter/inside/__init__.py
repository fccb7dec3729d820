"""What runs in a Python kernel's process, beside the user's code."""
