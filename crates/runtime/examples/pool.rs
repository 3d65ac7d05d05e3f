//! The pool on its own: a task of three stages, then the cost of a stage under each wait policy.
//!
//! `cargo run --release -p ridge-runtime --example pool [THREADS]`

use std::hint::black_box;
use std::sync::OnceLock;
use std::time::Instant;

use ridge_runtime::{PerWorker, Piece, Pool, PoolError, PoolSettings, Stage, Wait, default_threads};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let threads = std::env::args().nth(1).map_or(Ok(default_threads()), |text| text.parse())?;
    sum_of_squares(&mut Pool::new(&PoolSettings { threads, ..PoolSettings::default() })?)?;

    println!("\nmicroseconds a stage, for 8 pieces on {threads} threads");
    println!("{:<16}{:>10}{:>10}{:>10}{:>10}", "", "empty", "short", "long", "wake-up");
    let one = ("one thread".to_owned(), PoolSettings { threads: 1, ..PoolSettings::default() });
    let policies = Wait::ALL.map(|wait| (wait.to_string(), PoolSettings { threads, wait, pin: false }));
    for (name, settings) in [one].into_iter().chain(policies) {
        let mut pool = Pool::new(&settings)?;
        print!("{name:<16}");
        for steps in [0, 500, 25_000] {
            print!("{:>10.2}", time_stage(&mut pool, steps)?);
        }
        let last = pool.stats()[settings.threads - 1];
        println!("{:>10.2}", last.wake_up.as_secs_f64() * 1e6 / last.wake_ups.max(1) as f64);
    }
    Ok(())
}

fn sum_of_squares(pool: &mut Pool) -> Result<(), PoolError> {
    let threads = pool.threads();
    let (numbers, sums) = (OnceLock::<Vec<u64>>::new(), PerWorker::new(threads, || 0));
    let prepare = || _ = numbers.set((1..=1_000_000).collect());
    let compute = |piece: Piece| {
        let chunk = &numbers.wait()[piece.index * 10_000..][..10_000];
        *sums.get(piece.worker) += chunk.iter().map(|number| number * number).sum::<u64>();
    };
    let finish = || println!("sum of squares: {}", (0..threads).map(|worker| *sums.get(worker)).sum::<u64>());
    pool.run(&[Stage::serial(&prepare), Stage::parallel(100, &compute), Stage::serial(&finish)])
}

/// The median over batches of the mean time of a stage whose pieces each take `steps` multiplications.
fn time_stage(pool: &mut Pool, steps: u64) -> Result<f64, PoolError> {
    const BATCH: u32 = 100;
    let work = |_| _ = black_box((0..black_box(steps)).fold(3, |x: u64, step| x.wrapping_mul(x) ^ step));
    let mut times = Vec::new();
    for _ in 0..21 {
        let start = Instant::now();
        (0..BATCH).try_for_each(|_| pool.for_each(8, work))?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6 / f64::from(BATCH))
}
