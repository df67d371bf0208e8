"""Attention to a prompt of 77 tokens, with SDXL's and SD1.5's heads."""

from bandwidth import beside_reference, noise

if __name__ == "__main__":
    cases = {
        (queries, *heads): [
            noise(2, queries, *heads),
            noise(2, 77, *heads),
            noise(2, 77, *heads),
            0.1,
        ]
        for queries, *heads in [(1024, 20, 64), (4096, 10, 64), (4096, 8, 40)]
    }
    beside_reference("attend", cases)
