import { type Failure, failure, toFailure } from "../error.js";
import type * as core from "../generated/core.js";
import type { Call, Incoming, Outgoing } from "../link/protocol.js";
import { Opening } from "./opening.js";
import { crashListeners, whenAborted } from "./runtime.js";
import { Loan } from "./scope.js";

/** Holds one model, and answers a `Link`'s calls. It runs in a worker or beside the link. */
export class Host {
  private model?: core.Model;
  private readonly loan: Loan;
  private readonly snapshots = new Map<number, core.Snapshot>();
  private readonly running = new Map<number, AbortController>();
  private readonly crashed = (crash: Failure) => this.send({ crash });

  constructor(
    private readonly send: (message: Incoming) => void,
    gpu?: object,
  ) {
    this.loan = new Loan(gpu);
    crashListeners.add(this.crashed);
  }

  receive({ id, call }: Outgoing): void {
    if (!call) {
      this.running.get(id)?.abort();
      // A snapshot has its call's id, and may have been taken while the abort was on its way.
      this.release(id);
      return;
    }
    const controller = new AbortController();
    this.running.set(id, controller);
    this.answer(id, call, controller.signal)
      .then(
        (value) => this.send({ id, value }),
        (error) => this.send({ id, error: toFailure(error) }),
      )
      .finally(() => this.running.delete(id));
  }

  /** Frees the model without waiting for the garbage collector. */
  close(): void {
    crashListeners.delete(this.crashed);
    for (const controller of this.running.values()) controller.abort();
    for (const snapshot of this.snapshots.values()) snapshot.free();
    this.snapshots.clear();
    this.model?.free();
    this.model = undefined;
    this.loan.destroyDevices();
  }

  private release(snapshot: number): void {
    this.snapshots.get(snapshot)?.free();
    this.snapshots.delete(snapshot);
  }

  private async answer(id: number, call: Call, signal: AbortSignal): Promise<unknown> {
    const emit = (event: unknown) => this.send({ id, event });
    switch (call.method) {
      case "inspect":
        return new Opening(this.loan, signal).inspect(call.order);
      case "load": {
        const [model, facts] = await new Opening(this.loan, signal).load(call.order, emit);
        this.model = model;
        if (signal.aborted) this.close();
        return facts;
      }
      case "release":
        return this.release(call.snapshot);
    }

    if (!this.model) throw failure("disposed", "the model was disposed of; load it again");
    const from = call.snapshot === undefined ? undefined : this.snapshots.get(call.snapshot);
    const continuing = from && this.model.continuing(from);
    const [model, stop] = [continuing ?? this.model, whenAborted(signal)];
    try {
      if (call.method === "readout") return await model.readout(call.body, stop);
      if (call.method !== "snapshot") {
        return JSON.parse(
          await model.call(call.method, call.body, (json: string) => emit(JSON.parse(json)), stop),
        );
      }
      this.snapshots.set(id, await model.snapshot(call.body, stop));
      return id;
    } finally {
      continuing?.free();
    }
  }
}
