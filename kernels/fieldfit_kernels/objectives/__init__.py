"""The energies that the optimizers minimize, with their gradients and Hessians."""
