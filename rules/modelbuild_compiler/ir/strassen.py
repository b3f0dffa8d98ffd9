"""Strassen's product of 2x2 blocks. Each matrix has its blocks in row-major order."""

from modelbuild_compiler.ir.winograd import Matrix

#: The sums of the data's blocks, and of the weights', that each of the seven products multiplies.
DATA: Matrix = [
    [1, 0, 0, 1],
    [0, 0, 1, 1],
    [1, 0, 0, 0],
    [0, 0, 0, 1],
    [1, 1, 0, 0],
    [-1, 0, 1, 0],
    [0, 1, 0, -1],
]
WEIGHTS: Matrix = [
    [1, 0, 0, 1],
    [1, 0, 0, 0],
    [0, 1, 0, -1],
    [-1, 0, 1, 0],
    [0, 0, 0, 1],
    [1, 1, 0, 0],
    [0, 0, 1, 1],
]
#: Each block of the result, as a sum of the products.
BACK: Matrix = [[1, 0, 0, 1, -1, 0, 1], [0, 0, 1, 0, 1, 0, 0], [0, 1, 0, 1, 0, 0, 0], [1, -1, 1, 0, 0, 1, 0]]
#: The least normal float32. Nothing is divided by less.
TINY = 2.0**-126
