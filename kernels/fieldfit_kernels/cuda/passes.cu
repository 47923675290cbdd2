// Passes over rows. Where a row is split, a first launch writes one number for each chunk to
// `partial`, and the second reduces those. An array with a `period` repeats after that many rows.

// Call visit(i, values[i]) for a thread's entries. It loads DEPTH of them before it visits any,
// which the compiler will not do across the branches in exp.
template <class Visitor>
DEVICE void for_each_prefetched(IN(double) values, int first, int last, Visitor visit) {
    const int DEPTH = 4, step = blockDim.x;
    for (int i = first + threadIdx.x; i < last; i += DEPTH * step) {
        double fetched[DEPTH];
#pragma unroll
        for (int n = 0; n < DEPTH; ++n) fetched[n] = i + n * step < last ? values[i + n * step] : 0;
#pragma unroll
        for (int n = 0; n < DEPTH; ++n)
            if (i + n * step < last) visit(i + n * step, fetched[n]);
    }
}

// Reductions over entries first to last of a row, which every thread of the team gets.

DEVICE double reduce_sum(IN(double) values, IN(double) weights, int first, int last) {
    double sum = 0;
    if (weights) {
        FOR(i, first, last) sum += values[i] * weights[i];
    } else {
        FOR(i, first, last) sum += values[i];
    }
    return TEAM_SUM(sum);
}

DEVICE double reduce_log_sum_exp(IN(double) values, int first, int last) {
    double maximum = -1.7976931348623157e308;  // the lowest finite double
    double sum = 0;  // the sum is relative to the running maximum
    for_each_prefetched(values, first, last, [&](int, double value) {
        const double ratio = exp(-fabs(value - maximum));
        sum = value > maximum ? sum * ratio + 1 : sum + ratio;
        maximum = fmax(maximum, value);
    });
    const double team_maximum = TEAM_MAX(maximum);
    return team_maximum + log(TEAM_SUM(sum * exp(maximum - team_maximum)));
}

KERNEL dot(ROW_LAYOUT, IN(double) values, IN(double) weights, Index period, OUT(double) partial) {
    GET_CHUNK;
    if (weights) weights += chunk.row % period * row_length;
    values += chunk.row * row_length;
    const double sum = reduce_sum(values, weights, chunk.first, chunk.last);
    if (chunk.is_team_leader()) partial[chunk.index] = sum;
}

KERNEL log_sum_exp(ROW_LAYOUT, IN(double) field, OUT(double) partial) {
    GET_CHUNK;
    const double sum = reduce_log_sum_exp(field + chunk.row * row_length, chunk.first, chunk.last);
    if (chunk.is_team_leader()) partial[chunk.index] = sum;
}

KERNEL softmax(ROW_LAYOUT, IN(double) field, IN(double) partial, OUT(double) mass,
               OUT(double) log_totals) {
    GET_CHUNK;
    field += chunk.row * row_length, mass += chunk.row * row_length;
    const double log_total =
        partial ? reduce_log_sum_exp(partial + chunk.row * chunks_per_row, 0, chunks_per_row)
                : reduce_log_sum_exp(field, chunk.first, chunk.last);
    for_each_prefetched(field, chunk.first, chunk.last,
                        [&](int i, double value) { mass[i] = exp(value - log_total); });
    if (chunk.is_team_leader() && chunk.first == 0) log_totals[chunk.row] = log_total;
}

KERNEL apply_softmax_hessian(ROW_LAYOUT, IN(double) change, IN(double) mass, Index mass_period,
                             IN(double) cell_weights, Index weights_period,
                             IN(double) partial, OUT(double) result) {
    GET_CHUNK;
    change += chunk.row * row_length, result += chunk.row * row_length;
    mass += chunk.row % mass_period * row_length;
    cell_weights += chunk.row % weights_period * row_length;
    const double mean =
        partial ? reduce_sum(partial + chunk.row * chunks_per_row, nullptr, 0, chunks_per_row)
                : reduce_sum(change, mass, chunk.first, chunk.last);
    FOR(i, chunk.first, chunk.last) result[i] = cell_weights[i] * (change[i] - mean);
}

// The factor has one entry for each row (stride 0), or one for each entry of a row (stride 1).
// The result may alias `change` or `base`.
KERNEL multiply_add(ROW_LAYOUT, IN(double) factor, Index period, Index stride,
                    const double* change, const double* base, double* result) {
    GET_CHUNK;
    factor += chunk.row % period * (stride ? row_length : 1);
    const Index start = chunk.row * row_length;
    FOR(i, chunk.first, chunk.last)
        result[start + i] = factor[i * stride] * change[start + i] + base[start + i];
}
