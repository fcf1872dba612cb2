/** What ipywidgets leaves undone after a reload or a crash. */

import { isCodeCellModel } from '@jupyterlab/cells';
import { NotebookPanel } from '@jupyterlab/notebook';
import { Kernel } from '@jupyterlab/services';

import { WidgetsMessage } from './schema';

const TARGET = 'jupyter.widget';
const VIEW = 'application/vnd.jupyter.widget-view+json';
const PROTOCOL = '2.1.0';

interface WithTargets {
  _targetRegistry?: Record<string, ((comm: Kernel.IComm, message: object) => unknown) | undefined>;
}

/**
 * Give ipywidgets the models that it lacks, as if the kernel had just opened them. The kernel cannot really do
 * that, since other pages would hear it too, and drop the models that they show.
 */
export function restoreWidgets(panel: NotebookPanel, { states }: WidgetsMessage): void {
  const kernel = panel.sessionContext.session?.kernel;
  const open = (kernel as WithTargets | null | undefined)?._targetRegistry?.[TARGET];
  if (!kernel?.handleComms || !open) {
    return;
  }
  const missing = new Set(Object.keys(states).filter(id => !kernel.hasComm(id)));
  for (const id of missing) {
    const { state, buffers = [] } = states[id];
    open(kernel.createComm(TARGET, id), {
      content: { comm_id: id, data: { state, buffer_paths: buffers.map(buffer => buffer.path) } },
      metadata: { version: PROTOCOL },
      buffers: buffers.map(({ data }) => Uint8Array.from(atob(data), char => char.charCodeAt(0)).buffer)
    });
  }
  for (const cell of [...(panel.model?.cells ?? [])].filter(isCodeCellModel)) {
    for (let index = 0; index < cell.outputs.length; index++) {
      const output = cell.outputs.get(index);
      if (missing.has((output.data[VIEW] as { model_id?: string } | undefined)?.model_id ?? '')) {
        cell.outputs.set(index, output.toJSON()); // to have it drawn again
      }
    }
  }
}

/** ipywidgets does this at a restart, but not at a crash or shutdown. */
export function disconnectDashboards(panel: NotebookPanel): void {
  for (const cell of panel.content.widgets) {
    cell.node.querySelectorAll('.gc-dash').forEach(node => node.classList.add('jupyter-widgets-disconnected'));
  }
}
