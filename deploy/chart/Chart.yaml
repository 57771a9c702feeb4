apiVersion: v2
name: kvloom
description: An endpoint picker for one InferencePool, with an optional proxy, store, workers and coordinator
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
