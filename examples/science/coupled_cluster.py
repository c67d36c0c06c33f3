"""PySCF's RCCSD on a nitrogen molecule, with ckreg's einsum in the place of its own."""

import sys

from pyscf import gto, lib, scf
from pyscf.cc import rccsd

import ckreg


def hartree_fock(basis):
    return scf.RHF(gto.M(atom="N 0 0 0; N 0 0 1.0977", basis=basis, verbose=0)).run()


def correlation_energy(mean_field):
    return rccsd.RCCSD(mean_field).run().e_corr


if __name__ == "__main__":
    mean_field = hartree_fock(sys.argv[1] if sys.argv[1:] else "cc-pvtz")
    print("PySCF:", correlation_energy(mean_field))
    lib.einsum = ckreg.einsum
    print("ckreg:", correlation_energy(mean_field))
