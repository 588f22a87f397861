use std::sync::{Arc, mpsc};

use weftline::Model;

use crate::support::{FaultyBackend, greedy, tiny, tiny_path};

#[test]
fn the_last_handle_of_any_kind_frees_the_backend_before_its_drop_returns() {
    let backend = FaultyBackend::new(None, 1000);
    let part_of_runner = Arc::downgrade(&backend.submissions_left);
    let model = Model::builder().custom_backend(backend).open(tiny_path("llama")).unwrap();
    let snapshot = model.snapshot(vec![5, 6]).unwrap();
    let [first, second] = ["a", "b"].map(|text| greedy(model.complete(text), 100).stream().unwrap());
    let handle = second.cancel_handle();
    drop((model, first));
    assert!(part_of_runner.upgrade().is_some());

    assert_eq!(second.wait().unwrap().ids.len(), 100);
    assert!(part_of_runner.upgrade().is_none());
    handle.cancel();
    assert_eq!(snapshot.ids(), [5, 6]);
}

#[test]
fn a_hook_may_own_the_last_handle() {
    /// Reports when the model that this holds has been dropped without a panic.
    struct Owner(Option<Model>, mpsc::Sender<()>);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.0 = None;
            self.1.send(()).unwrap();
        }
    }
    let model = tiny("llama");
    let (sender, dropped) = mpsc::channel();
    let (release, released) = mpsc::channel::<()>();
    let owner = Owner(Some(model.clone()), sender);
    let hook = move |_: &[u32], _: &mut [f32]| assert!(released.recv().is_err() && owner.0.is_some());
    let generation = greedy(model.complete("hi"), 200).logits_hook(hook).stream().unwrap();
    drop((model, generation, release));
    dropped.recv().unwrap();
}

#[cfg(target_os = "linux")]
#[test]
fn twenty_loads_return_their_threads_and_memory() {
    use std::process::Command;

    // The counts are the whole process's, so the test runs again in a process of its own.
    const ALONE: &str = "WEFTLINE_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let name = "lifetime::twenty_loads_return_their_threads_and_memory";
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", name])
            .env(ALONE, "1")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(output.status.success() && report.contains("1 passed"), "{report}");
    }

    let status = |key: &str| -> u64 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    };
    let cycle = || {
        let builder = Model::builder().backend(weftline::BackendKind::Cpu).threads(2);
        let model = builder.open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
        assert_eq!(greedy(model.complete("One, two,"), 2).run().unwrap().text, " three,");
    };
    let threads = status("Threads:");
    cycle();
    let kilobytes = status("VmRSS:");
    (1..20).for_each(|_| cycle());
    // The kernel may count a thread for a moment after it has been joined.
    let returned = (0..1000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        status("Threads:") == threads
    });
    assert!(returned, "{threads} threads became {}", status("Threads:"));
    // One model is 270 MB and its tokenizer 10; the allocator may keep a little of what is freed.
    assert!(status("VmRSS:") < kilobytes + 100_000, "{kilobytes} kB became {}", status("VmRSS:"));
}
