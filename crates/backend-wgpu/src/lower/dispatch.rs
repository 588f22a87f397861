use weftline_shaders::{Access, Params, Shader};

use crate::resource::Resource;

/// One run of a kernel.
#[derive(Clone, Debug)]
pub struct Dispatch {
    /// The rule and the shape, for people.
    pub label: String,
    pub shader: Shader,
    /// In the order of the shader's bindings.
    pub resources: Vec<Resource>,
    pub grid: [u32; 3],
    /// The least that it must read and compute, where that is known and matters.
    pub bytes: u64,
    pub flops: u64,
}

impl Dispatch {
    pub fn new(file: &'static str, params: Params, grid: [u32; 3]) -> Self {
        Self {
            label: file.into(),
            shader: Shader::new(file, params),
            resources: Vec::new(),
            grid,
            bytes: 0,
            flops: 0,
        }
    }

    pub fn labelled(self, label: String) -> Self {
        Self { label, ..self }
    }

    pub fn with(mut self, params: Params) -> Self {
        self.shader.set(params);
        self
    }

    /// Binds `resource`, if there is one, for reading.
    pub fn reads(self, name: &'static str, resource: impl Into<Option<Resource>>) -> Self {
        self.binds(name, resource, Access::Read)
    }

    pub fn writes(self, name: &'static str, resource: Resource) -> Self {
        self.binds(name, resource, Access::Write)
    }

    pub fn binds(
        mut self,
        name: &'static str,
        resource: impl Into<Option<Resource>>,
        access: Access,
    ) -> Self {
        if let Some(resource) = resource.into() {
            self.shader.bind(name, access);
            self.resources.push(resource);
        }
        self
    }

    #[cfg(replay)]
    pub fn uses(&self) -> impl Iterator<Item = (Resource, Access)> {
        self.resources.iter().copied().zip(self.shader.accesses())
    }
}
