/** Figures and states as text. */

import { Device, isFinished, Run, State, VERSION } from './schema';

export const MAGIC = '%%gputask';

/** Each state has a shape as well as a colour. */
export const SYMBOLS: Record<State | 'waiting', string> = {
  queued: '○',
  waiting: '◐',
  running: '●',
  stopping: '◌',
  done: '✓',
  failed: '✕',
  cancelled: '⊘',
  skipped: '↷'
};

export function isTask(source: string): boolean {
  return /^\s*%%gputask(\s|$)/.test(source);
}

/** A task that has started can still be held up at one of its statements. */
export function stateOf(run: Run): State | 'waiting' {
  return run.state === 'running' && run.waitingFor ? 'waiting' : run.state;
}

export function size(bytes: number | null): string {
  if (bytes === null) {
    return 'unknown';
  }
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
}

export function elapsed(run: Run, now: number): string {
  if (run.startedAt === null) {
    return '';
  }
  const seconds = Math.max(0, (run.endedAt ?? now) - run.startedAt);
  if (seconds < 60) {
    return `${isFinished(run) ? seconds.toFixed(1) : Math.floor(seconds)} s`;
  }
  const minutes = Math.floor(seconds / 60);
  const rest = (count: number) => String(Math.floor(count % 60)).padStart(2, '0');
  return minutes < 60 ? `${minutes} min ${rest(seconds)} s` : `${Math.floor(minutes / 60)} h ${rest(minutes)} min`;
}

export function memory(run: Run): string {
  if (isFinished(run)) {
    return run.peakBytes ? `peak ${size(run.peakBytes)}` : '';
  }
  return run.bytes ? size(run.bytes) : '';
}

/** As "2g.10gb #1", or "2g.10gb #0:1" where several GPUs are partitioned. gpucells/model/slice_names.py agrees. */
export function sliceName(slice: Device, devices: Device[]): string {
  const gpus = devices.filter(device => !device.parent);
  const number = gpus.findIndex(gpu => slice.parent && gpu.uuid === slice.parent);
  if (number < 0) {
    return slice.profile ?? 'profile unknown';
  }
  const index = devices.filter(device => device.parent === slice.parent).indexOf(slice);
  const several = gpus.filter(gpu => gpu.partitioned).length > 1;
  return `${slice.profile ?? 'slice'} #${several ? `${number}:` : ''}${index}`;
}

export function labelsOf(run: Run): string[] {
  return run.device.split(', ');
}

function place(label: string, devices: Device[]): string {
  const slice = devices.find(device => device.label === label && (device.profile ?? device.parent));
  return label === 'cpu' ? 'CPU' : slice ? `MIG ${sliceName(slice, devices)}` : label;
}

export function facts(run: Run, devices: Device[], now: number): string[] {
  const [done, total] = run.progress ?? [];
  return [
    labelsOf(run)
      .map(label => place(label, devices))
      .join(', '),
    elapsed(run, now),
    memory(run),
    done === undefined ? '' : `${done.toLocaleString()} ${total ? `of ${total.toLocaleString()}` : 'done'}`,
    run.attempts > 1 ? `attempt ${run.attempts}` : ''
  ].filter(Boolean);
}

export function note(run: Run): string {
  if (run.state === 'stopping') {
    return 'stops at its next Python instruction; if it caught the interrupt, cancel again';
  }
  if (run.waitingFor) {
    return `waiting for ${run.waitingFor.replaceAll('`', '')}`;
  }
  return run.state === 'cancelled' ? '' : (run.error ?? '');
}

export function hint(run: Run): string {
  return run.hint && run.state !== 'stopping' ? `To avoid it: ${run.hint.replaceAll('`', '')}` : '';
}

export function usage({ usedBytes, totalBytes }: Device): string {
  return totalBytes === null ? 'memory unknown' : `${size(usedBytes)} of ${size(totalBytes)}`;
}

export function versionProblem(kernels: unknown): string {
  return (
    `The gpucells extension speaks version ${VERSION} and this kernel version ${String(kernels)}. ` +
    'Install the same gpucells for JupyterLab and for the kernel, then restart the kernel and reload the page.'
  );
}
