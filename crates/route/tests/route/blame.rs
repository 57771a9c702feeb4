//! Whose fault a failure is.

use super::*;

const SERVED: Ending = Ending::Served(None);
const FAILED: Ending = Ending::Failed;

/// Each step is a request's number, the worker that it goes to, and how it ends there.
#[track_caller]
fn check(steps: &[(u32, usize, Ending)], open: [bool; 3]) {
    let mut fleet = Fleet::new(Policy::RoundRobin, 3, ROOMY);
    for &(request, worker, ending) in steps {
        let avoid: Vec<_> = fleet.ids.iter().copied().filter(|id| id.index() != worker).collect();
        let id = fleet.scheduler.submit(0.0, Arc::new(streamed(&completion([request; 8]))), &avoid);
        assert_eq!(fleet.verdicts().len(), 1);
        fleet.scheduler.finish(0.0, id, ending);
    }
    assert_eq!([0, 1, 2].map(|worker| fleet.status(worker).breaker_open), open);
}

#[test]
fn a_request_that_fails_on_a_second_worker_is_itself_at_fault() {
    let thrice = [(1, 0, FAILED); 3];
    check(&thrice, [true, false, false]);
    check(&[&thrice[..], &[(1, 1, FAILED); 9], &thrice].concat(), [false; 3]);
}

#[test]
fn failures_count_after_all_if_another_worker_serves_the_request() {
    let tries = |request| [(request, 0, FAILED), (request, 1, FAILED), (request, 2, SERVED)];
    check(&[1, 2, 3].map(tries).concat(), [true, true, false]);
}

#[test]
fn requests_that_would_open_every_breaker_leave_none_open() {
    let steps: Vec<_> = (0..9).map(|request| (request, request as usize % 3, FAILED)).collect();
    check(&steps[..8], [true, true, false]);
    check(&steps, [false; 3]);
}
