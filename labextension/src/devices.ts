/** GPUs and their MIG slices, as the sidebar draws them. */

import { breakable, element } from './dom';
import { labelsOf, size, sliceName, usage } from './format';
import { Device, PARTS, Run } from './schema';

function bar(device: Device): HTMLElement {
  const node = element('div', 'bar');
  const known = PARTS.filter(part => device.parts[part]);
  const explained = known.reduce((sum, part) => sum + (part === 'reserved' ? 0 : (device.parts[part] ?? 0)), 0);
  const add = (part: string, bytes: number) => {
    const piece = element('span', 'part');
    piece.dataset.part = part;
    piece.style.width = `${(100 * bytes) / (device.totalBytes ?? Infinity)}%`;
    node.append(piece);
  };
  for (const part of PARTS) {
    const unexplained = part === 'other' ? Math.max(0, (device.usedBytes ?? 0) - explained) : 0;
    add(part, (device.parts[part] ?? 0) + unexplained);
  }
  node.role = 'img';
  node.ariaLabel = node.title = PARTS.map(part => `${part}: ${size(device.parts[part])}`).join('\n');
  return node;
}

function line(name: string, left: string, right: string): HTMLElement {
  return element('div', name, element('span', 'label', left), element('span', 'detail', right));
}

function tenants(device: Device, runs: Run[]): string {
  const here = runs.filter(run => labelsOf(run).includes(device.label) && run.state !== 'queued');
  return here.length ? `runs ${here.map(run => run.name).join(', ')}` : '';
}

function body(device: Device, runs: Run[]): HTMLElement[] {
  const busy = device.utilization === null ? 'load unknown' : `${device.utilization}% busy`;
  const nodes = [bar(device), line('figures', usage(device), busy)];
  const remark = device.unreachable ? `⊘ unreachable: ${device.unreachable}` : tenants(device, runs);
  return remark ? [...nodes, element('div', 'remark', ...breakable(remark))] : nodes;
}

/** The slices side by side, each as wide as its share of the memory. */
function strip(slices: Device[]): HTMLElement {
  const node = element('div', 'strip');
  for (const slice of slices) {
    const piece = element('span', 'piece', slice.profile?.split('.')[0] ?? '?');
    piece.title = slice.profile ?? 'profile unknown';
    piece.style.flexGrow = String(slice.totalBytes ? slice.totalBytes / 2 ** 20 : 1);
    node.append(piece);
  }
  return node;
}

function sliceView(slice: Device, devices: Device[], runs: Run[]): HTMLElement {
  const label = slice.label.startsWith('cuda:') ? slice.label : '';
  return element('div', 'slice', line('title', sliceName(slice, devices), label), ...body(slice, runs));
}

function legend(): HTMLElement {
  const entries = PARTS.map(part => {
    const swatch = element('span', 'part');
    swatch.dataset.part = part;
    return element('span', 'entry', swatch, part);
  });
  return element('div', 'legend', ...entries);
}

export function deviceViews(devices: Device[], unfinished: Run[]): HTMLElement[] {
  if (devices.length === 0) {
    return [element('p', 'message', 'No GPU was found. Tasks run on the CPU.')];
  }
  const gpus = devices.filter(device => !device.parent || !devices.some(gpu => gpu.uuid === device.parent));
  const views = gpus.map(gpu => {
    const slices = devices.filter(device => device.parent && device.parent === gpu.uuid);
    const label = gpu.label.startsWith('cuda:') ? gpu.label : gpu.partitioned ? 'MIG' : 'GPU';
    const title = line('title', label, gpu.name ?? 'name unknown');
    const rest = slices.length
      ? [strip(slices), ...slices.map(slice => sliceView(slice, devices, unfinished))]
      : body(gpu, unfinished);
    return element('div', 'device', title, ...rest);
  });
  return [...views, legend()];
}
