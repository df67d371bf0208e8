"""Small tools around torch. Its private parts are used only here, in `compiler` and in `graphs`."""
