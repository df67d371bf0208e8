"""The forms that a layer's weight comes in, how each reaches compiled code, and our copies."""
