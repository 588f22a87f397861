use futures_lite::future::block_on;
use weftline::{AdapterKind, BackendKind, Builder, Error, GpuFeatures, Model, engine, wgpu};

use crate::generation::assert_readout;
use crate::smollm2::assert_greedy_replies;
use crate::support::{greedy, tiny_path};

/// A builder for a device that the test owns, as an application would.
fn on_own_device(required_limits: wgpu::Limits) -> (Builder, wgpu::Device) {
    let adapter = block_on(wgpu::Instance::default().request_adapter(&Default::default())).unwrap();
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (device, queue) = block_on(adapter.request_device(&descriptor)).unwrap();
    (Model::builder().wgpu_device(&adapter, device.clone(), queue), device)
}

#[test]
#[ignore = "slow"]
fn slow_greedy_replies_match() {
    assert_greedy_replies(BackendKind::Gpu);
}

#[test]
fn readouts_match_transformers_with_every_set_of_features() {
    for features in [GpuFeatures::Native, GpuFeatures::Browser, GpuFeatures::Minimal] {
        let model =
            Model::builder().backend(BackendKind::Gpu).gpu_features(features).open(tiny_path("llama"));
        assert_readout(&model.unwrap(), 1e-2);
    }
}

#[test]
fn auto_takes_only_a_hardware_gpu_and_a_named_one_never_falls_back() {
    let has_hardware =
        block_on(weftline::adapters()).iter().any(|adapter| adapter.kind != AdapterKind::Software);
    let expected = if has_hardware { BackendKind::Gpu } else { BackendKind::Cpu };
    assert_eq!(Model::open(tiny_path("llama")).unwrap().device().backend, Some(expected));

    let error = Model::builder().adapter("no such card").open(tiny_path("llama")).unwrap_err();
    assert!(matches!(error, Error::Device(_)) && error.to_string().contains("no such card"), "{error}");
}

#[test]
fn the_applications_device_runs_a_model_until_it_is_destroyed() {
    let (builder, device) = on_own_device(wgpu::Limits::default());
    let model = builder.open(tiny_path("llama")).unwrap();
    assert_readout(&model, 1e-2);

    let destroy_at_third = move |seen: &[u32], _: &mut [f32]| {
        if seen.len() == 3 {
            device.destroy();
        }
    };
    let lost = greedy(model.generate(vec![5]), 50).logits_hook(destroy_at_third).run();
    assert!(matches!(lost, Err(Error::DeviceLost(_))), "{lost:?}");
    assert!(matches!(model.health(), Err(Error::DeviceLost(_))));
    assert_readout(&on_own_device(wgpu::Limits::default()).0.open(tiny_path("llama")).unwrap(), 1e-2);
}

#[test]
fn a_context_beyond_the_devices_buffers_is_refused_with_one_that_fits() {
    let limits = wgpu::Limits { max_storage_buffer_binding_size: 1 << 20, ..Default::default() };
    let open = |context| on_own_device(limits.clone()).0.context(context).open(tiny_path("llama"));
    // A layer's keys and values of 100,000 tokens are 12.8 MB.
    let error = open(100_000).unwrap_err();
    let Error::Engine(engine::Error::ContextTooLarge { context: 100_000, fits }) = error else {
        panic!("{error}");
    };
    assert_eq!(open(fits).unwrap().context(), 8192);
}
