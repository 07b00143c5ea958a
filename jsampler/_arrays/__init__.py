"""The array operations that the shared logic needs, and that the array API lacks."""
