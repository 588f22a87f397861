//! What a build without the GPU backend answers about GPUs.
#![allow(missing_docs, reason = "they mirror the GPU backend's types")]

#[derive(Debug)]
pub enum AdapterKind {
    Other,
}

pub struct Adapter {
    pub index: usize,
    pub name: String,
    pub api: String,
    pub kind: AdapterKind,
    pub driver: String,
    pub features: Vec<&'static str>,
    pub memory: Option<u64>,
}

pub struct Timing {
    pub kernel: String,
    pub calls: u64,
    pub seconds: f64,
    pub bytes: u64,
    pub flops: u64,
}

pub async fn adapters() -> Vec<Adapter> {
    Vec::new()
}

impl crate::Model {
    pub fn take_timings(&self) -> Vec<Timing> {
        Vec::new()
    }
}
