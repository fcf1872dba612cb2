import { NotebookPanel } from '@jupyterlab/notebook';
import { Widget } from '@lumino/widgets';

import { deviceViews } from './devices';
import { button, element, onSingleClick, setText } from './dom';
import { Link } from './link';
import { RunView } from './runview';
import { isFinished, Run } from './schema';

/** What runs, then what is next, then what has ended, latest first. */
function byInterest(a: Run, b: Run): number {
  const rank = (run: Run) => (isFinished(run) ? 2 : run.state === 'queued' ? 1 : 0);
  return rank(a) - rank(b) || (isFinished(a) ? b.number - a.number : a.number - b.number);
}

async function jumpTo(panel: NotebookPanel, cellId: string | null): Promise<void> {
  const notebook = panel.content;
  const index = notebook.widgets.findIndex(cell => cell.model.id === cellId);
  if (index >= 0) {
    notebook.deselectAll();
    notebook.activeCellIndex = index;
    await notebook.scrollToItem(index, 'center');
  }
}

/** The devices and tasks of the current notebook's kernel. */
export class Sidebar extends Widget {
  private link: Link | null = null;
  private readonly rows = new Map<number, RunView>();
  private readonly message = element('p', 'message');
  private readonly devices = element('div', 'devices');
  private readonly tasks = element('div', 'tasks');
  private readonly footnote = element('p', 'message');
  private readonly cancelAll = button('cancel', 'Cancel all', () => this.link?.send({ type: 'cancelAll' }));
  private readonly content = element(
    'div',
    'content',
    element('div', 'heading', element('h2', 'caption', 'Devices')),
    this.devices,
    element('div', 'heading', element('h2', 'caption', 'Tasks'), this.cancelAll),
    this.tasks,
    this.footnote
  );

  constructor(private readonly reveal: (panel: NotebookPanel) => void) {
    super();
    this.addClass('gpucells-sidebar');
    this.node.append(this.message, this.content);
  }

  follow(link: Link | null): void {
    this.link?.changed.disconnect(this.update, this);
    this.link?.showInSidebar(false);
    this.rows.clear();
    this.tasks.replaceChildren();
    this.link = link;
    link?.changed.connect(this.update, this);
    link?.showInSidebar(this.isVisible);
    this.update();
  }

  protected onAfterAttach(): void {
    this.follow(this.link);
  }

  protected onAfterShow(): void {
    this.follow(this.link);
  }

  protected onBeforeHide(): void {
    this.link?.showInSidebar(false);
  }

  protected onUpdateRequest(): void {
    const { link } = this;
    if (!this.isVisible) {
      return;
    }
    const advice = link?.connected ? '' : 'Run %load_ext gpucells in a notebook to see its devices and tasks here.';
    setText(this.message, link?.problem ?? advice);
    this.content.hidden = this.message.textContent !== '';
    if (link && !this.content.hidden) {
      const { unfinished } = link;
      this.devices.replaceChildren(...deviceViews(link.devices, unfinished));
      this.cancelAll.hidden = unfinished.length === 0;
      this.showRuns(link);
    }
  }

  private showRuns(link: Link): void {
    for (const [number, row] of this.rows) {
      if (!link.runs.has(number)) {
        row.node.remove();
        this.rows.delete(number);
      }
    }
    let next = this.tasks.firstChild;
    for (const run of [...link.runs.values()].sort(byInterest)) {
      const row = this.rows.get(run.number) ?? this.addRow(link, run);
      row.show(run);
      if (row.node === next) {
        next = next.nextSibling;
      } else {
        this.tasks.insertBefore(row.node, next);
      }
    }
    const more = link.omitted ? `${link.omitted.toLocaleString()} more in gpucells.tasks()` : '';
    setText(this.footnote, link.runs.size ? more : 'No tasks yet. Put %%gputask on the first line of a cell.');
  }

  private addRow(link: Link, { number }: Run): RunView {
    const name = element('button', 'name'); // so that the keyboard reaches it
    name.title = 'Go to its cell';
    const row = new RunView(link, 'row', name);
    onSingleClick(row.node, ({ target }) => {
      if (!(target as Element).closest('.gpucells-cancel')) {
        this.reveal(link.panel);
        void jumpTo(link.panel, link.runs.get(number)?.cell ?? null);
      }
    });
    this.rows.set(number, row);
    return row;
  }
}
