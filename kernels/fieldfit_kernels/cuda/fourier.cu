// The steps before and after a real FFT that make it the transform between cells and modes.
// Arrays have shape (batch, outer_size, inner_size), and a row runs along the inner axis. A
// spectrum stores only the bins up to inner_size / 2, since bin -b is the conjugate of bin b.
// Each kernel takes a lookup table for the outer axis, and then one for the inner axis.

struct alignas(16) Complex {
    double re, im;
};
DEVICE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
DEVICE Complex operator*(Complex a, double b) { return {a.re * b, a.im * b}; }
DEVICE Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
DEVICE Complex conjugate(Complex a) { return {a.re, -a.im}; }
DEVICE Index negate_bin(Index bin, Index bins) { return bin ? bins - bin : 0; }

// Fetch each entry from its source and give it a sign, which is 0 for padding.
KERNEL reorder(ROW_LAYOUT, Index outer_size, IN(double) values, Index source_outer_size,
               Index source_inner_size, IN(Index) outer_sources, IN(double) outer_signs,
               IN(Index) sources, IN(double) signs, OUT(double) result) {
    GET_CHUNK;
    const Index member = chunk.row / outer_size, outer_index = chunk.row % outer_size;
    values += (member * source_outer_size + outer_sources[outer_index]) * source_inner_size;
    result += chunk.row * row_length;
    const double sign = outer_signs[outer_index];
    FOR(i, chunk.first, chunk.last) result[i] = sign * signs[i] * values[sources[i]];
}

// Along one axis, a mode's coefficient is Re(weight * spectrum[bin]). The result is multiplied by
// `scale`, which repeats after `period` rows, and added to `addend`, where those are given.
KERNEL to_modes(ROW_LAYOUT, Index outer_size, IN(Complex) spectrum, IN(Index) outer_bins,
                IN(Complex) outer_weights, IN(Index) bins, IN(Complex) weights, IN(double) scale,
                Index period, IN(double) addend, OUT(double) result) {
    GET_CHUNK;
    const Index outer_index = chunk.row % outer_size, first_row = chunk.row - outer_index;
    const Index stored_bins = row_length / 2 + 1, start = chunk.row * row_length;
    const Index outer_bin = outer_bins[outer_index];
    const Complex* positive = spectrum + (first_row + outer_bin) * stored_bins;
    const Complex* negative =
        spectrum + (first_row + negate_bin(outer_bin, outer_size)) * stored_bins;
    const Complex half = outer_weights[outer_index] * 0.5;
    const Index scale_start = chunk.row % period * row_length;
    FOR(i, chunk.first, chunk.last) {
        const bool is_mirrored = bins[i] >= stored_bins;
        const Index bin = is_mirrored ? row_length - bins[i] : bins[i];
        const Complex sum = half * positive[bin] + conjugate(half) * negative[bin];
        double value = (weights[i] * (is_mirrored ? conjugate(sum) : sum)).re;
        if (scale) value *= scale[scale_start + i];
        result[start + i] = addend ? value + addend[start + i] : value;
    }
}

// The adjoint of to_modes: bin b collects the modes of b and of -b. Its tables are indexed by bin.
KERNEL to_bins(ROW_LAYOUT, Index outer_size, Index inner_size, IN(double) coefficients,
               IN(Index) outer_modes, IN(Complex) outer_weights, IN(Index) modes,
               IN(Complex) weights, IN(double) scale, Index period, OUT(Complex) spectrum) {
    GET_CHUNK;
    const Index outer_index = chunk.row % outer_size;
    const Index opposite = negate_bin(outer_index, outer_size);
    const Index positive = chunk.row - outer_index + outer_modes[outer_index];
    const Index negative = chunk.row - outer_index + outer_modes[opposite];
    const Index positive_scale = positive % period, negative_scale = negative % period;
    const Complex first = conjugate(outer_weights[outer_index]), second = outer_weights[opposite];
    auto combine_rows = [&](Index mode) {
        double a = coefficients[positive * inner_size + mode];
        double b = coefficients[negative * inner_size + mode];
        if (scale) {
            a *= scale[positive_scale * inner_size + mode];
            b *= scale[negative_scale * inner_size + mode];
        }
        return first * a + second * b;
    };
    FOR(i, chunk.first, chunk.last) {
        const Index other = negate_bin(i, inner_size);
        const Complex sum = conjugate(weights[i]) * combine_rows(modes[i]) +
                            weights[other] * combine_rows(modes[other]);
        spectrum[chunk.row * row_length + i] = sum * 0.25;
    }
}
