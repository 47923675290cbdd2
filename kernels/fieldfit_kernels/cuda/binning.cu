// Binning and interpolation of a batch. A row of work is one member.
//
// Binning gives the same counts on every run. Threads add in no fixed order, so they add integers:
// a count is two 64-bit words, of whole units and of 2^-31 units.

typedef unsigned long long Word;
enum AxisLayout { CELL_COUNT, IS_PERIODIC, IS_INTERVAL, SIZE, FIRST_PLANE, FIELD_COUNT };
const int MAX_AXES = 4;
#define FRACTIONS_PER_UNIT 2147483648.0

// The cells of one axis that a point contributes to.
struct Taps {
    int count;
    Index cell[4];
    double fraction[4];
};

// One combination of a tap from each axis, on the flattened lattice.
struct Corner {
    Index cell;
    double fraction;
};

DEVICE Taps compute_linear_taps(Index cell_count, bool is_periodic, double position) {
    double index = position * cell_count - 0.5;
    if (!is_periodic) index = fmin(fmax(index, 0.0), cell_count - 1.0);
    const double below = is_periodic ? floor(index) : fmin(floor(index), cell_count - 2.0);
    const Index left = (Index(below) % cell_count + cell_count) % cell_count;
    return {2, {left, (left + 1) % cell_count}, {1 - (index - below), index - below}};
}

// The first differences of a uniform density from `low` to `high`.
DEVICE Taps compute_interval_taps(Index cell_count, bool is_periodic, double low, double high,
                                  double min_width) {
    const double width = fmin(fmax((high - low) * cell_count, min_width), double(cell_count));
    double start = (is_periodic ? low - floor(low) : low) * cell_count;
    start = fmin(fmax(start, 0.0), is_periodic ? cell_count : cell_count - width);
    const Index first = Index(start), last = Index(start + width);
    const double height = 1 / width;
    const double rise = (start - first) * height, fall = (start + width - last) * height;
    return {4, {first, first + 1, last, last + 1}, {height - rise, rise, fall - height, -fall}};
}

// Fill `taps` for one point and return its number of corners. `point` points into the first plane
// of the coordinates, which have a plane of `plane_size` entries for each position or interval end.
DEVICE int compute_taps(Index ndim, IN(Index) layouts, IN(double) point, Index plane_size,
                        double min_width, Taps* taps) {
    int corner_count = 1;
    for (int axis = 0; axis < ndim; ++axis) {
        const Index* layout = layouts + axis * FIELD_COUNT;
        const double* ends = point + layout[FIRST_PLANE] * plane_size;
        taps[axis] = layout[IS_INTERVAL]
                         ? compute_interval_taps(layout[CELL_COUNT], layout[IS_PERIODIC], ends[0],
                                                 ends[plane_size], min_width)
                         : compute_linear_taps(layout[CELL_COUNT], layout[IS_PERIODIC], ends[0]);
        corner_count *= taps[axis].count;
    }
    return corner_count;
}

DEVICE Corner get_corner(Index ndim, IN(Index) layouts, const Taps* taps, int number) {
    Corner corner = {0, 1.0};
    for (int axis = 0; axis < ndim; number /= taps[axis++].count) {
        const int tap = number % taps[axis].count;
        corner.cell = corner.cell * layouts[axis * FIELD_COUNT + SIZE] + taps[axis].cell[tap];
        corner.fraction *= taps[axis].fraction[tap];
    }
    return corner;
}

// `row_length` is the number of points of a member, and `counts` has shape (member, cell_count, 2).
KERNEL bin_points(ROW_LAYOUT, Index ndim, IN(Index) layouts, IN(double) coordinates,
                  IN(double) weights, double min_width, IN(double) units, Index cell_count,
                  Word* counts) {
    GET_CHUNK;
    for (int i = chunk.first + threadIdx.x; i < chunk.last; i += blockDim.x) {
        const Index point = chunk.row * row_length + i;
        const double weight = weights[point] / units[chunk.row];
        if (weight == 0) continue;
        Taps taps[MAX_AXES];
        const int corner_count =
            compute_taps(ndim, layouts, coordinates + point, row_count * row_length, min_width, taps);
        for (int number = 0; number < corner_count; ++number) {
            const Corner corner = get_corner(ndim, layouts, taps, number);
            const double amount = weight * corner.fraction, whole = rint(amount);
            Word* count = counts + 2 * (chunk.row * cell_count + corner.cell);
            atomicAdd(count, Word(Index(whole)));
            atomicAdd(count + 1, Word(Index(rint((amount - whole) * FRACTIONS_PER_UNIT))));
        }
    }
}

// `row_length` is the number of points of a member times `column_count`.
KERNEL interpolate(ROW_LAYOUT, Index ndim, IN(Index) layouts, IN(double) positions,
                   IN(double) table, Index cell_count, Index column_count, OUT(double) result) {
    GET_CHUNK;
    const Index point_count = row_length / column_count;
    for (int i = chunk.first + threadIdx.x; i < chunk.last; i += blockDim.x) {
        const Index point = chunk.row * point_count + i / column_count;
        const double* column = table + chunk.row * cell_count * column_count + i % column_count;
        Taps taps[MAX_AXES];
        const int corner_count =
            compute_taps(ndim, layouts, positions + point, row_count * point_count, 0.0, taps);
        double sum = 0;
        for (int number = 0; number < corner_count; ++number) {
            const Corner corner = get_corner(ndim, layouts, taps, number);
            sum += corner.fraction * column[corner.cell * column_count];
        }
        result[chunk.row * row_length + i] = sum;
    }
}
