//! Translates wgpu's cooperative matrices to Chromium's subgroup matrices, which do the same under other names.

const RENAMED: &[(&str, &str)] = &[
    ("enable wgpu_cooperative_matrix;", "enable subgroups;\nenable chromium_experimental_subgroup_matrix;"),
    ("diagnostic(off, derivative_uniformity)", "diagnostic(off, chromium.subgroup_matrix_uniformity)"),
    ("coop_mat8x8<f16, A>", "subgroup_matrix_left<f16, 8, 8>"),
    ("coop_mat8x8<f16, B>", "subgroup_matrix_right<f16, 8, 8>"),
    ("coop_mat8x8<f32, C>", "subgroup_matrix_result<f32, 8, 8>"),
    ("coop_mat16x16<f16, A>", "subgroup_matrix_left<f16, 16, 16>"),
    ("coop_mat16x16<f16, B>", "subgroup_matrix_right<f16, 16, 16>"),
    ("coop_mat16x16<f32, C>", "subgroup_matrix_result<f32, 16, 16>"),
    ("coopMultiplyAdd(", "subgroupMatrixMultiplyAccumulate("),
];

/// Rewrites a rendered kernel for Chromium. A kernel without cooperative matrices does not change.
pub fn to_subgroup_matrices(source: &str) -> String {
    let mut translated = String::new();
    for line in source.lines() {
        translated += &translate_load(line).or_else(|| translate_store(line)).unwrap_or_else(|| line.into());
        translated.push('\n');
    }
    for (name, replacement) in RENAMED {
        translated = translated.replace(name, replacement);
    }
    translated
}

/// Translates `coopLoad<TYPE>(&ARRAY[INDEX], ..`. A line has at most one load, and its index has no square brackets.
fn translate_load(line: &str) -> Option<String> {
    let (before, call) = line.split_once("coopLoad")?;
    let (suffix, call) = call.split_once('<')?;
    let (matrix_type, arguments) = call.split_once(">(")?;
    let (array, index, after) = split_element(arguments)?;
    let order = if suffix == "T" { "row_major" } else { "col_major" };
    Some(format!("{before}subgroupMatrixLoad<{matrix_type}, {order}>({array}, {index}{after}"))
}

/// Translates `coopStoreT(MATRIX, &ARRAY[INDEX], ..`.
fn translate_store(line: &str) -> Option<String> {
    let (before, arguments) = line.split_once("coopStoreT(")?;
    let (matrix, arguments) = arguments.split_once(", ")?;
    let (array, index, after) = split_element(arguments)?;
    Some(format!("{before}subgroupMatrixStore<row_major>({array}, {index}, {matrix}{after}"))
}

/// Splits `&ARRAY[INDEX]REST` into its three parts.
fn split_element(text: &str) -> Option<(&str, &str, &str)> {
    let (array, text) = text.split_once('[')?;
    let (index, rest) = text.split_once(']')?;
    Some((array, index, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_and_stores_keep_their_order_and_their_arguments() {
        let wgpu = "x = coopLoadT<Left>(&a[at(1, 2)], 16);
            s = coopMultiplyAdd(x, coopLoad<Right>(&b[i], PITCH), s);
            coopStoreT(s, &c[2 * i], 8);";
        let chromium = "x = subgroupMatrixLoad<Left, row_major>(&a, at(1, 2), 16);
            s = subgroupMatrixMultiplyAccumulate(x, subgroupMatrixLoad<Right, col_major>(&b, i, PITCH), s);
            subgroupMatrixStore<row_major>(&c, 2 * i, s, 8);\n";
        assert_eq!(to_subgroup_matrices(wgpu), chromium);
    }
}
