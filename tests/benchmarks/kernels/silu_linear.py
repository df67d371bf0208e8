"""The time embedding's layer in a UNet's residual block."""

from bandwidth import beside_reference, noise

if __name__ == "__main__":
    cases = {width: [noise(2, 1280), noise(width, 1280), noise(width)] for width in (320, 1280)}
    beside_reference("silu_linear", cases)
