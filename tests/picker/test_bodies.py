"""What the picker does with a client's body before it goes on."""

import gzip

from programs import eventually

PLANTED = b'{"model":"m","prompt":"a","kv_transfer_params":{},"vllm_xargs":{"ec_transfer_params":{}}}'
CLEAN = b'{"model":"m","prompt":"a","vllm_xargs":{}}'
BY_STAGE = """plugins: [{type: header-profile-handler}, {type: max-score-picker}]
schedulingProfiles: [{name: decode, plugins: [{pluginRef: max-score-picker}]}]"""


def padded(length):
    return CLEAN.rjust(length)


def test_transfer_parameters_pass_only_on_a_coordinators_legs(rig):
    leg = {"epp-profile": "decode"}
    assert rig().ask(PLANTED, headers=leg).verdict().body("request_body") == CLEAN
    behind_coordinator = rig(BY_STAGE, flags=["--allow-experimental-plugins"])
    assert behind_coordinator.ask(PLANTED, headers=leg).verdict().body("request_body") == PLANTED
    assert behind_coordinator.ask(PLANTED).verdict().body("request_body") == CLEAN


def test_a_compressed_body_goes_on_plain(rig):
    exchange = rig().ask(gzip.compress(b"\xef\xbb\xbf" + PLANTED), headers={"content-encoding": "gzip"}).verdict()
    assert "content-encoding" in exchange.common.header_mutation.remove_headers
    assert (exchange.body("request_body"), exchange.headers["content-length"]) == (CLEAN, str(len(CLEAN)))


def test_unfinished_bodies_are_bounded_in_total(rig):
    rig = rig(flags=["--max-body-size=1MiB", "--max-total-body-size=1MiB"])
    upload = rig.start().send(request_body={"body": b" " * 900_000})
    # The answer to a later message shows that the picker has read that one.
    upload.send(response_headers={})
    next(upload.replies)
    assert [rig.route(padded(length)).status for length in (500_000, 100)] == [503, 200]
    upload.outbox.put(None)
    eventually(lambda: rig.route(padded(500_000)).status == 200)


def test_a_body_that_never_ends_is_refused(rig):
    assert rig(flags=["--client-timeout=100ms"]).start().verdict().status == 408
