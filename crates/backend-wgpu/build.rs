//! Sets `cfg(replay)` where the feature is on and wgpu has a Vulkan backend.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(replay)");
    let os = std::env::var("CARGO_CFG_TARGET_OS").unwrap_or_default();
    if std::env::var_os("CARGO_FEATURE_REPLAY").is_some() && ["windows", "linux", "android"].contains(&&*os) {
        println!("cargo::rustc-cfg=replay");
    }
}
