import numpy as np

from uctk.inference.region.tiles import block_pixels, cover, doubtful_blocks


def test_tiles_cover_what_is_needed_and_stay_inside():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = rng.integers(1, 30, 2)
        height, width = (int(rng.integers(1, side + 1)) for side in shape)
        needed = rng.random(shape) < rng.choice([0.01, 0.1, 1])
        covered = np.zeros_like(needed)
        for row, column in cover(needed, (height, width)):
            tile = covered[row : row + height, column : column + width]
            assert min(row, column) >= 0 and tile.shape == (height, width)
            assert needed[row : row + height, column : column + width].any()
            tile[:] = True
        assert covered[needed].all()


def test_a_patch_of_a_tiles_size_takes_one_tile_wherever_it_lies():
    needed = np.zeros((20, 20), bool)
    needed[3:7, 9:15] = True
    assert cover(needed, (4, 6)) == [(3, 9)]


def blocks_of(foreground):
    return np.argwhere(doubtful_blocks(np.stack([1 - foreground, foreground]), 0.1)).tolist()


def test_blocks_hold_the_doubt_the_mask_with_its_edge_and_the_likeliest_pixel():
    foreground = np.zeros((40, 50), np.float32)
    foreground[20, 20] = 0.09
    assert blocks_of(foreground) == [[1, 1]]
    foreground[39, 49] = 0.11
    assert blocks_of(foreground) == [[2, 3]]
    foreground[3, 15] = 1
    assert blocks_of(foreground) == [[0, 0], [0, 1], [2, 3]]


def test_blocks_at_the_border_are_cut_short():
    assert block_pixels(np.array([[False, False], [False, True]]), (17, 18)).tolist() == [304, 305]
