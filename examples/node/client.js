// A client made from the .proto files alone. With `gausscore serve` running:
//
//   npm install && node client.js [HOST:PORT]

import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const definition = loader.loadSync(["gausscore/v1/query_service.proto", "gausscore/v1/tensor_service.proto"], {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  longs: Number,
});
const { ModelService, QueryService, TensorService } = grpc.loadPackageDefinition(definition).gausscore.v1;
const [models, queries, tensors] = [ModelService, QueryService, TensorService].map(
  (Service) => new Service(process.argv[2] ?? "localhost:50051", grpc.credentials.createInsecure()),
);

// A tensor is a type, a shape and little-endian bytes.
const matrix = (rows) => ({
  dtype: "DATA_TYPE_FLOAT32",
  shape: [rows.length, rows[0].length],
  data: Buffer.from(Float32Array.from(rows.flat()).buffer),
});
const gaussians = (mean, variance) => ({ mean: matrix(mean), variance: matrix(variance) });
const floats = ({ data }) => [...new Float32Array(Uint8Array.from(data).buffer)];

// An RPC that streams takes a small request as its only message. Past 4 MiB, see `Payload` in tensor.proto.
const entities = gaussians([[0, 0], [1, 0], [3, 1]], [[1, 1], [1, 1], [1, 1]]);
const contents = {
  settings: { similarity: "SIMILARITY_KL" },
  entities,
  relations: gaussians([[-1, 0]], [[2, 2]]),
  entityLabels: { strings: ["zero", "one", "three"] },
  relationLabels: { strings: ["precedes"] },
};
await promisify((done) => models.putModel(done).end({ name: "numbers", contents, temporary: true }))();

const best = await promisify(queries.topK).call(queries, {
  model: { name: "numbers" },
  queries: { heads: { keys: { strings: ["zero"] } }, relations: { strings: ["precedes"] } },
  k: 3,
});

const [distances] = await tensors
  .pairSimilarity()
  .end({ query: gaussians([[0, 0]], [[4, 4]]), item: entities, kind: "SIMILARITY_WASSERSTEIN" })
  .toArray();

console.log(JSON.stringify({ tails: best.labels.strings, scores: floats(best.scores), wasserstein: floats(distances.scores) }));
