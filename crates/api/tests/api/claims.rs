//! What holds of each parser for any bytes. `mutations.rs` tries these in every test run, and `fuzz/` for longer.

use bytes::Bytes;
use kvloom_api::kv_events::Batch;
use kvloom_api::outline::Outline;
use kvloom_api::scrape::Scrape;
use kvloom_api::sse::{self, Splitter};
use kvloom_api::{ApiType, JsonObject, ReplyObserver, ReportedUsage, Reuse};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

pub(crate) const ALL: [fn(&[u8]); 6] = [body_editor, outline, stream_rewriter, kv_events, requests, metrics_page];

/// It takes the objects that a parser takes, and an edit changes what it names and nothing else.
fn body_editor(text: &[u8]) {
    let parsed = JsonObject::parse(Bytes::copy_from_slice(text));
    let Ok(mut expected) = serde_json::from_slice::<Map<String, Value>>(text) else { return };
    let mut object = parsed.unwrap();
    let absent: String = expected.keys().map(String::as_str).chain(["+"]).collect();
    object.set(&absent, 1);
    object.remove(&absent);
    assert_eq!(object.to_bytes(), text);
    if let [removed, changed] = &expected.keys().take(2).cloned().collect::<Vec<_>>()[..] {
        object.remove(removed);
        object.set(changed, [7]);
        expected.shift_remove(removed);
        expected[changed] = Value::from([7]);
        assert_eq!(serde_json::from_slice::<Map<String, Value>>(&object.to_bytes()).unwrap(), expected);
    }
}

/// The skeleton is JSON exactly if the whole is, and each of its values leads back to the whole's.
fn outline(text: &[u8]) {
    let outline = Outline::of(text);
    let [skeleton, whole] = [outline.skeleton(), text].map(|text| serde_json::from_slice::<Vec<&RawValue>>(text).ok());
    let restored = skeleton.map(|values| values.into_iter().map(|value| outline.restore(value)).collect::<Vec<_>>());
    assert_eq!(restored, whole.map(|values| values.into_iter().map(RawValue::get).collect()));
    let [skeleton, whole] = [outline.skeleton(), text].map(|text| serde_json::from_slice::<&RawValue>(text).ok());
    assert_eq!(skeleton.map(|value| outline.restore(value)), whole.map(RawValue::get));
}

/// The events, and what is learned from a reply, do not depend on the chunks. A rewritten usage is JSON with no more
/// cached tokens than were set.
fn stream_rewriter(stream: &[u8]) {
    let chunks = |size| stream.chunks(size).map(Bytes::copy_from_slice);
    let sizes = [usize::MAX, 1 + stream.len() % 7];
    let [whole, cut] = sizes.map(|size| {
        let mut splitter = Splitter::default();
        let mut batches: Vec<_> = chunks(size).map(|chunk| splitter.push(chunk).unwrap()).collect();
        batches.push(splitter.finish());
        assert_eq!(batches.concat(), stream);
        assert_eq!(batches.iter().flat_map(|batch| sse::events(batch)).collect::<Vec<_>>().concat(), stream);
        batches.iter().flat_map(|batch| sse::data(batch)).map(Bytes::copy_from_slice).collect::<Vec<_>>()
    });
    assert_eq!(whole, cut);
    assert_eq!(sse::edit_data(&Bytes::copy_from_slice(stream), Some), stream);
    for is_stream in [true, false] {
        let [whole, cut] = sizes.map(|size| {
            let mut observer = ReplyObserver::new(is_stream);
            chunks(size).for_each(|chunk| _ = observer.observe(&chunk));
            observer.finish()
        });
        assert_eq!(whole, cut);
    }
    for data in whole.into_iter().filter(|data| ReportedUsage::read(data).is_some()) {
        let Ok(event) = JsonObject::parse(data) else { continue };
        for api in ApiType::ALL {
            let mut edited = event.clone();
            api.set_reuse(&mut edited, Reuse { cached_tokens: 5, recomputed_tokens: Some(1), written_tokens: Some(2) });
            let edited = JsonObject::parse(edited.to_bytes()).unwrap();
            let details = match api {
                ApiType::Chat | ApiType::Completions | ApiType::Generate => "prompt_tokens_details",
                ApiType::Responses => "input_tokens_details",
                ApiType::Messages => continue,
            };
            let enveloped = || edited.object("response").filter(|_| api == ApiType::Responses)?.object("usage");
            if let Some(usage) = edited.object("usage").or_else(enveloped) {
                assert!(usage.object(details).unwrap().get::<u64>("cached_tokens").unwrap() <= 5);
            }
        }
    }
}

/// Whatever is read can be written, and then reads as the same number of events.
fn kv_events(payload: &[u8]) {
    if let Ok((batch, _)) = Batch::decode(payload) {
        let (again, skipped) = Batch::decode(&batch.encode()).unwrap();
        assert_eq!((again.events.len(), skipped), (batch.events.len(), 0));
    }
}

fn requests(body: &[u8]) {
    for error in ApiType::ALL.into_iter().filter_map(|api| Some(api.error_response(api.parse(body).err()?))) {
        assert_eq!(error.status(), 400);
    }
}

fn metrics_page(page: &[u8]) {
    let cache = Scrape::read(&String::from_utf8_lossy(page)).cache;
    assert!(cache.is_none_or(|cache| (1..=1 << 32).contains(&cache.tokens)));
}
