// Run the trace processor of Perfetto's UI, which is a web worker with WebAssembly, under Node.js.
// The argument is the UI's folder. Standard input and output carry the processor's own RPC stream.
const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

const inFolder = (name) => fs.readFileSync(path.join(process.argv[2], path.basename(name)));
const worker = {
  WorkerGlobalScope: class {},
  XMLHttpRequest: class {
    open(method, name) {
      this.response = inFolder(name);
    }
    send() {}
  },
  location: { href: "worker:engine_bundle.js" },
  console: new console.Console(process.stderr),
  ...{ TextDecoder, TextEncoder, Uint8Array, performance, crypto, setTimeout, clearTimeout },
};
worker.self = worker;
vm.runInNewContext(inFolder("engine_bundle.js").toString(), worker, { displayErrors: false });

// The worker finishes its start-up in a promise.
setImmediate(() => {
  const port = { postMessage: (reply) => process.stdout.write(reply) };
  worker.onmessage({ data: port });
  port.onmessage({ data: fs.readFileSync(0) });
});
