"""One amplitude of a random quantum circuit on a grid of qubits, as a tensor network."""

import itertools

import numpy as np
import opt_einsum


def network(rows, columns, depth, seed=0):
    """The spec and the tensors of <0...0| circuit |0...0>."""
    random, symbols = np.random.default_rng(seed), map(opt_einsum.get_symbol, itertools.count())
    wires = {place: next(symbols) for place in itertools.product(range(rows), range(columns))}
    zero = np.array([1, 0], np.complex64)
    terms, tensors = [*wires.values()], [zero] * len(wires)
    for layer in range(depth):
        down, right = (1, 0) if layer % 2 else (0, 1)
        for row, column in list(wires):
            pair = (row, column), (row + down, column + right)
            if pair[1] in wires and (row + column + layer // 2) % 2 == 0:
                before = "".join(wires[place] for place in pair)
                wires |= {place: next(symbols) for place in pair}
                terms.append("".join(wires[place] for place in pair) + before)
                unitary, _ = np.linalg.qr(random.normal(size=(4, 4, 2)) @ [1, 1j])
                tensors.append(unitary.astype(np.complex64).reshape(2, 2, 2, 2))
    return ",".join([*terms, *wires.values()]) + "->", tensors + [zero] * len(wires)


def expression(spec, tensors):
    """The order is found once, and serves any backend and any gates."""
    search = opt_einsum.RandomGreedy(max_repeats=32)
    return opt_einsum.contract_expression(spec, *(x.shape for x in tensors), optimize=search)


if __name__ == "__main__":
    spec, tensors = network(rows=5, columns=5, depth=10)
    amplitude = expression(spec, tensors)
    print("ckreg:", amplitude(*tensors, backend="ckreg"))
    print("NumPy:", amplitude(*tensors, backend="numpy"))
