"""GELU and the rounding to fp8, in Flux's double and single blocks."""

from bandwidth import beside_reference, noise

if __name__ == "__main__":
    x = noise(4352, 12288)
    cases = {
        "GELU alone": [x, None, None],
        "after attention's result": [x, noise(4352, 3072), None],
    }
    beside_reference("quantise", cases)
