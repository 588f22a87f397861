//! Runs the tests under Vulkan's validation layer, so that any message from the layer fails them.

use std::ffi::CStr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ash::vk;

use crate::process;

const LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";
/// The id of the message that [`record_hazard`] must cause.
const HAZARD_ID: &str = "SYNC-HAZARD-WRITE-AFTER-WRITE";
const ADVICE: &str = "the GPU tests need Vulkan's validation layer; install it:
  Debian, Ubuntu: sudo apt-get install vulkan-validationlayers
  Fedora:         sudo dnf install vulkan-validation-layers
  Arch:           sudo pacman -S vulkan-validation-layers";

/// Makes `command` and its children load the layer, which prints a message and then stops the process.
pub fn enable(command: &mut Command) -> &mut Command {
    command
        .env("VK_INSTANCE_LAYERS", &*LAYER.to_string_lossy())
        .env("VK_LAYER_SETTINGS_PATH", process::root().join("xtask/src/vk_layer_settings.txt"))
}

/// Installs the layer if it is missing, and proves that it fails a program with a synchronization fault.
/// The loader skips a missing layer in silence, and the layer skips a setting that it does not know.
pub fn ensure_layer() -> Result<()> {
    if !is_installed()? {
        process::apt_install(&["vulkan-validationlayers"]).context(ADVICE)?;
    }
    // The stopped process may leave a core file.
    let folder = tempfile::tempdir()?;
    let mut faulty = Command::new(std::env::current_exe()?);
    faulty.arg("vulkan-hazard").current_dir(&folder);
    let output = enable(&mut faulty).output().context("could not start xtask again")?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        !output.status.success() && stdout.contains(HAZARD_ID),
        "Vulkan's validation layer did not stop a program with a {HAZARD_ID} ({}), so it would miss the \
         faults of the tests too\n{stdout}{stderr}",
        output.status
    );
    Ok(())
}

#[allow(unsafe_code, reason = "Vulkan is a C interface")]
fn is_installed() -> Result<bool> {
    // SAFETY: the loader outlives its one call, which takes no handle.
    let layers =
        unsafe { ash::Entry::load().context("no Vulkan loader")?.enumerate_instance_layer_properties()? };
    Ok(layers.iter().any(|layer| layer.layer_name_as_c_str().is_ok_and(|name| name == LAYER)))
}

/// Records two writes to one buffer with no barrier between them, which only synchronization validation reports.
#[allow(unsafe_code, reason = "Vulkan is a C interface")]
pub fn record_hazard() -> Result<()> {
    const BYTES: u64 = 256;
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_1);
    let instance_info = vk::InstanceCreateInfo::default().application_info(&application);
    let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
    let device_info = vk::DeviceCreateInfo::default().queue_create_infos(&queues);
    let buffer_info = vk::BufferCreateInfo::default().size(BYTES).usage(vk::BufferUsageFlags::TRANSFER_DST);
    // SAFETY: each handle is used with its parent, and is destroyed before it. The commands are never submitted.
    unsafe {
        let loader = ash::Entry::load()?;
        let instance = loader.create_instance(&instance_info, None)?;
        let adapter = *instance.enumerate_physical_devices()?.first().context("no Vulkan device")?;
        let device = instance.create_device(adapter, &device_info, None)?;

        let buffer = device.create_buffer(&buffer_info, None)?;
        let needs = device.get_buffer_memory_requirements(buffer);
        let memory_info = vk::MemoryAllocateInfo::default()
            .allocation_size(needs.size)
            .memory_type_index(needs.memory_type_bits.trailing_zeros());
        let memory = device.allocate_memory(&memory_info, None)?;
        device.bind_buffer_memory(buffer, memory, 0)?;

        let pool = device.create_command_pool(&vk::CommandPoolCreateInfo::default(), None)?;
        let commands_info =
            vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
        let commands = device.allocate_command_buffers(&commands_info)?[0];
        device.begin_command_buffer(commands, &vk::CommandBufferBeginInfo::default())?;
        device.cmd_fill_buffer(commands, buffer, 0, BYTES, 0);
        device.cmd_fill_buffer(commands, buffer, 0, BYTES, 1);

        device.destroy_command_pool(pool, None);
        device.destroy_buffer(buffer, None);
        device.free_memory(memory, None);
        device.destroy_device(None);
        instance.destroy_instance(None);
    }
    Ok(())
}
