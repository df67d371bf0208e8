"""The gated layer of SDXL's and SD1.5's blocks."""

from bandwidth import beside_reference, noise

if __name__ == "__main__":
    cases = {
        (rows, depth): [noise(rows, depth), noise(8 * depth, depth) / depth**0.5, noise(8 * depth)]
        for rows, depth in [(2048, 1280), (8192, 640), (8192, 320)]
    }
    beside_reference("geglu", cases)
