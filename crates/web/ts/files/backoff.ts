import { aborted, WeftlineError } from "../error.js";

/** The pause before each new try. */
const PAUSES_MS = [250, 1000, 3000];
/** A server that asks for a longer wait than this is not tried again. The hub's rate limits last five minutes. */
const MAX_WAIT_MS = 330_000;

/** The server asks for fewer requests. */
export class RateLimitError extends WeftlineError {
  /** `waitMs` is how long the server asked for, or 0 if it did not say. */
  private constructor(
    url: string,
    status: number,
    readonly waitMs: number,
  ) {
    const when = waitMs > 0 ? `in ${Math.ceil(waitMs / 1000)} seconds` : "in a few minutes";
    const message = `${url} is limiting requests (status ${status}); load it again ${when}`;
    super({ code: "download_failed", message });
  }

  /** The error that a response stands for, if it is a rate limit. */
  static of(url: string, { status, headers }: Response): RateLimitError | undefined {
    const isLimit = status === 429 || (status === 503 && headers.has("retry-after"));
    return isLimit ? new RateLimitError(url, status, waitAskedIn(headers)) : undefined;
  }
}

/** Reads `Retry-After`, which holds seconds or a date, or else the hub's `RateLimit: "api";r=0;t=55`. */
function waitAskedIn(headers: Headers): number {
  const value = headers.get("retry-after") ?? headers.get("ratelimit")?.match(/;\s*t=(\d+)/)?.[1] ?? "0";
  if (/^\d+$/.test(value)) return Number(value) * 1000;
  // The server's clock may differ from this machine's.
  const now = Date.parse(headers.get("date") ?? "") || Date.now();
  return Math.max(Date.parse(value) - now, 0) || 0;
}

/** Counts the failures of one request, and pauses between its tries. */
export class Backoff {
  private failures = 0;

  constructor(private readonly signal: AbortSignal) {}

  reset(): void {
    this.failures = 0;
  }

  /** Waits until the next try is due. Throws `error` if there should be none. */
  async pauseAfter(error: WeftlineError): Promise<void> {
    const pause = PAUSES_MS[this.failures++];
    const asked = error instanceof RateLimitError ? error.waitMs : 0;
    if (error.code !== "download_failed" || pause === undefined || asked > MAX_WAIT_MS) throw error;
    await sleep(Math.max(pause, asked), this.signal);
  }
}

function sleep(milliseconds: number, signal: AbortSignal): Promise<void> {
  if (signal.aborted) return Promise.reject(aborted());
  return new Promise((resolve, reject) => {
    const abort = () => {
      clearTimeout(timer);
      reject(aborted());
    };
    const timer = setTimeout(() => {
      signal.removeEventListener("abort", abort);
      resolve();
    }, milliseconds);
    signal.addEventListener("abort", abort, { once: true });
  });
}
