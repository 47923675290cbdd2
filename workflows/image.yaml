# Where do the photons of a faint image come from? Dead pixels have no count, and are filled in.
data: data/photons.csv
y: [column, row]
counts: photons
bounds: {column: [-0.5, 47.5], row: [-0.5, 47.5]}
grid: 48 # a cell for each pixel
frame: box
prior: {smoothness: 2.5, amplitude: 2}
sweep:
  prior.length: {log: [0.04, 0.64, 5]}
output: results/image.zarr
