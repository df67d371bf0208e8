"""The norm and the rotary embedding of Flux's and Wan's queries."""

from bandwidth import beside_reference, noise

if __name__ == "__main__":
    shapes = [(1, 4352, 24, 128), (2, 14040, 12, 1536)]
    cases = {
        (samples, tokens, heads): [
            [noise(samples, tokens, heads, 128)], [noise(normed)], 1e-6,
            noise(1, tokens, 1, 64, 2, 2).float(),
        ]
        for samples, tokens, heads, normed in shapes
    }  # fmt: skip
    beside_reference("rope", cases)
