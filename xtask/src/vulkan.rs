//! Makes sure that the GPU tests have a Vulkan device.

use anyhow::{Context, Result, bail};
use ash::vk;

use crate::process;

const DEBIAN_PACKAGES: [&str; 2] = ["libvulkan1", "mesa-vulkan-drivers"];
const ADVICE: &str = "the GPU tests need a Vulkan device; install your GPU's driver, or Mesa's software one:
  Debian, Ubuntu: sudo apt-get install libvulkan1 mesa-vulkan-drivers
  Fedora:         sudo dnf install vulkan-loader mesa-vulkan-drivers
  Arch:           sudo pacman -S vulkan-icd-loader vulkan-swrast";

/// Returns the names of the Vulkan devices. If there is none, this first tries to install a software driver.
pub fn ensure_device() -> Result<Vec<String>> {
    let cause = match devices() {
        Ok(names) => return Ok(names),
        Err(cause) => cause,
    };
    // The loader looks only where these variables point, so if there is a loader, installing another driver would
    // not help.
    let choice =
        ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].into_iter().find(|name| std::env::var_os(name).is_some());
    if let Some(variable) = choice.filter(|_| !cause.is::<ash::LoadingError>()) {
        bail!("{variable} names no working Vulkan driver ({cause:#}); correct it or unset it");
    }
    process::apt_install(&DEBIAN_PACKAGES)
        .and_then(|()| devices())
        .or_else(|later| bail!("{cause:#}; {later:#}\n{ADVICE}"))
}

/// Lists the devices through the Vulkan loader, as the tests will.
#[allow(unsafe_code, reason = "Vulkan is a C interface")]
fn devices() -> Result<Vec<String>> {
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_1);
    let options = vk::InstanceCreateInfo::default().application_info(&application);
    // SAFETY: the loader outlives the instance, and the instance every use of its devices.
    let properties: Vec<_> = unsafe {
        let loader = ash::Entry::load().context("no Vulkan loader")?;
        let instance = loader.create_instance(&options, None).context("no Vulkan driver")?;
        let found = instance.enumerate_physical_devices().unwrap_or_default();
        let properties =
            found.iter().map(|&device| instance.get_physical_device_properties(device)).collect();
        instance.destroy_instance(None);
        properties
    };
    if properties.is_empty() {
        bail!("no Vulkan driver found a device");
    }
    properties.iter().map(|device| Ok(device.device_name_as_c_str()?.to_string_lossy().into())).collect()
}
