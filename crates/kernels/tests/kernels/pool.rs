use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use kvloom_kernels::Pool;

fn assert_runs_each_once(pool: &mut Pool, tasks: usize) {
    let runs: Vec<_> = (0..tasks).map(|_| AtomicU32::new(0)).collect();
    pool.run(tasks, &|task| _ = runs[task].fetch_add(1, Ordering::Relaxed));
    assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
}

#[test]
fn every_task_runs_exactly_once() {
    let mut rng = fastrand::Rng::with_seed(0);
    for mut pool in [1, 2, 5].map(|threads| Pool::new(threads).unwrap()) {
        (0..5000).for_each(|_| assert_runs_each_once(&mut pool, rng.usize(..40)));
    }
}

#[test]
fn sleeping_helpers_wake_for_the_next_job() {
    let mut pool = Pool::new(3).unwrap();
    for _ in 0..3 {
        std::thread::sleep(Duration::from_millis(20));
        let (together, leaders) = (Barrier::new(3), AtomicU32::new(0));
        pool.run(3, &|_| _ = leaders.fetch_add(together.wait().is_leader().into(), Ordering::Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
    let mut pool = Pool::new(3).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(30, &|task| assert_ne!(task, 29)))).is_err());
    assert_runs_each_once(&mut pool, 30);
}
