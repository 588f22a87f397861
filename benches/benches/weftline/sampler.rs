//! Times the host's sampler.

use std::hint::black_box;

use criterion::Criterion;
use weftline_parity::random_values;
use weftline_sampling::{Sampler, Settings};

const VOCABULARY: u32 = 151_936;

fn sampler(change: fn(&mut Settings)) -> Sampler {
    let mut settings = Settings::default();
    change(&mut settings);
    let prompt: Vec<_> = (0..512).map(|at| at * 293).collect();
    Sampler::new(settings, VOCABULARY, &prompt).expect("the settings are valid")
}

/// The usual samplers, by name. A GPU can run all of them too.
pub fn usual() -> [(&'static str, Sampler); 4] {
    [
        ("greedy", sampler(|settings| settings.temperature = 0.0)),
        ("default", sampler(|_| {})),
        ("top_k=256", sampler(|settings| settings.top_k = 256)),
        ("penalties", sampler(|settings| settings.repeat_penalty = 1.1)),
    ]
}

pub fn bench(criterion: &mut Criterion) {
    let logits: Vec<_> = random_values(VOCABULARY as usize, 0).iter().map(|value| 4.0 * value).collect();
    let mask = vec![0x1111_1111; VOCABULARY.div_ceil(32) as usize];
    let mut group = criterion.benchmark_group("host_sampler");
    let mut time = |name: &str, sampler: Sampler, mask: Option<&[u32]>| {
        group
            .bench_function(name, |bencher| bencher.iter(|| sampler.draw(black_box(&logits), mask).unwrap()));
    };
    for (name, sampler) in usual() {
        time(name, sampler, None);
    }
    time("whole_vocabulary", sampler(|settings| settings.top_k = 0), None);
    time("masked", sampler(|_| {}), Some(&mask));
}
