//! What each kernel can do without. A template sees these as `none` when they are not given, and any other name
//! that is not given is an error. So a misspelt flag cannot silently be false.

/// The parameters that the kernel in `file` may lack.
pub fn params(file: &str) -> &'static [&'static str] {
    match file {
        "embed" => &["encoding"],
        "matmul" | "matmul_coop" => &["experts"],
        "matvec" => &["experts", "norm"],
        "stage" => &["norm"],
        _ => &[],
    }
}

/// The buffers that the kernel in `file` may lack.
pub fn buffers(file: &str) -> &'static [&'static str] {
    match file {
        "attention_coop" | "basis_attention" | "basis_write" => &["source"],
        "attention_merge" => &["older"],
        "attention_split" => &["constants", "keys", "source", "values"],
        "heads" => &["cache", "constants", "keys", "out", "rows", "source", "values", "x"],
        "map" => &["constants", "other"],
        "matmul" | "matmul_coop" => &["constants", "residual"],
        "matvec" => &["constants", "gate", "residual", "staged"],
        "norm" => &["constants"],
        "sample" => &["results"],
        "sample_peaks" => &["rows"],
        "stage" => &["constants", "gate"],
        _ => &[],
    }
}
